-- Jobs that run on a dial-out worker. The lease names its peer, and follows it to any server.

-- If its server vanishes, a peer needs one grace period to notice and one to reach another.
CREATE FUNCTION lease_for_peer(of_provider text, period interval) RETURNS interval
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN greatest(period, (SELECT make_interval(secs => 2 * (config ->> 'grace')::float8 + 5)
                             FROM providers WHERE name = of_provider));
END $$;

-- Before a job is sent. Returns the places, from 0, of the leases that are lost.
CREATE FUNCTION assign_to_peers(assignments json) RETURNS json LANGUAGE plpgsql AS $$
DECLARE
    a record;
    place integer := 0;
    lost integer[] := '{}';
BEGIN
    FOR a IN SELECT * FROM json_to_recordset(assignments)
             AS (id uuid, token uuid, attempt integer, peer text, connection bigint, name text, task text)
    LOOP
        UPDATE leases
        SET peer = a.peer, peer_connection = a.connection, duration = lease_for_peer(provider, duration),
            expires_at = clock_timestamp() + lease_for_peer(provider, duration)
        WHERE id = a.id AND token = a.token;
        IF FOUND THEN
            UPDATE calls SET worker = a.name, request_id = a.task
            WHERE generation_id = a.id AND number = a.attempt;
        ELSE
            lost := lost || place;
        END IF;
        place := place + 1;
    END LOOP;
    RETURN to_json(lost);
END $$;

-- Gives a peer's leases to the server that it has just connected to, whoever holds them. It does
-- not wait for one that is locked, since with others locked that could deadlock.
CREATE FUNCTION take_over_peer(
    of_peer text, connection bigint, of_provider text, new_token uuid, period interval
) RETURNS json LANGUAGE plpgsql AS $$
DECLARE
    locked leases[] := ARRAY(
        SELECT l FROM leases l WHERE provider = of_provider AND peer = of_peer FOR UPDATE SKIP LOCKED);
    l leases;
    task text;
    taken json[] := '{}';
BEGIN
    IF (SELECT count(*) FROM leases WHERE provider = of_provider AND peer = of_peer)
        <> cardinality(locked)
    THEN
        RETURN '{"again": true}';
    ELSIF EXISTS (SELECT FROM unnest(locked) WHERE peer_connection > connection) THEN
        RETURN '{"is_stale": true}';
    END IF;
    period := lease_for_peer(of_provider, period);
    FOREACH l IN ARRAY locked LOOP
        PERFORM abandon_uploads(l);
        UPDATE leases
        SET token = new_token, duration = period, expires_at = clock_timestamp() + period,
            granted_in = this_database(), peer_connection = connection
        WHERE id = l.id RETURNING * INTO l;
        -- settle() knows a repeat of itself by the attempt's token.
        UPDATE calls SET token = new_token WHERE generation_id = l.id AND number = l.attempts
        RETURNING request_id INTO task;
        taken := taken || json_build_object(
            'lease', lease_json(l), 'task', task, 'age', extract(epoch FROM now() - l.started_at));
    END LOOP;
    RETURN json_build_object('taken', taken);
END $$;
