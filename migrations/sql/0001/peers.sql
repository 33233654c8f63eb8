-- Jobs that run on a dial-out worker. The lease names its peer, and follows it to any server.

-- Before a job is sent. Returns the places, from 0, of the leases that are lost.
CREATE FUNCTION assign_to_peers(assignments json) RETURNS json LANGUAGE plpgsql AS $$
DECLARE
    a record;
    place integer := 0;
    lost integer[] := '{}';
BEGIN
    FOR a IN SELECT * FROM json_to_recordset(assignments)
             AS (id uuid, token uuid, attempt integer, peer text, name text, task text)
    LOOP
        UPDATE leases SET peer = a.peer WHERE id = a.id AND token = a.token;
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

-- Gives a peer's leases to the server that it has just connected to, whoever holds them. NULL where
-- one is locked, since waiting for that with others locked could deadlock.
CREATE FUNCTION take_over_peer(of_peer text, of_provider text, new_token uuid, period interval)
RETURNS json LANGUAGE plpgsql AS $$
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
        RETURN NULL;
    END IF;
    FOREACH l IN ARRAY locked LOOP
        PERFORM abandon_uploads(l);
        UPDATE leases
        SET token = new_token, duration = period, expires_at = clock_timestamp() + period,
            granted_in = this_database()
        WHERE id = l.id RETURNING * INTO l;
        -- settle() knows a repeat of itself by the attempt's token.
        UPDATE calls SET token = new_token WHERE generation_id = l.id AND number = l.attempts
        RETURNING request_id INTO task;
        taken := taken || json_build_object(
            'lease', lease_json(l), 'task', task, 'age', extract(epoch FROM now() - l.started_at));
    END LOOP;
    RETURN to_json(taken);
END $$;
