-- Jobs that run at a provider and are polled. Their attempt outlives its worker: the lease stays,
-- and so keeps its slot, while it passes from one worker to the next.

CREATE TYPE submission AS (
    id uuid, token uuid, attempt integer, provider text, key_id text, part text, remote_job jsonb
);

CREATE FUNCTION disown(of_provider text, of_key text, job jsonb) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO unwanted VALUES (of_provider, job ->> 'id', job, of_key, now(), now())
    ON CONFLICT DO NOTHING;
    PERFORM pg_notify('orchestrator_unwanted', '');
END $$;

CREATE FUNCTION disown_attempt(l leases) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM disown(l.provider, l.key_id, job.value)
    FROM calls c, jsonb_each(c.remote_jobs) job
    WHERE c.generation_id = l.id AND c.number = l.attempts;
END $$;

-- Returns the places, from 0, of the submissions whose leases are lost.
CREATE FUNCTION save_submissions(submissions json) RETURNS json LANGUAGE plpgsql AS $$
DECLARE
    s submission;
    place integer := 0;
    lost integer[] := '{}';
BEGIN
    FOR s IN SELECT * FROM json_populate_recordset(NULL::submission, submissions) LOOP
        UPDATE leases SET polled = true WHERE id = s.id AND token = s.token;
        IF FOUND THEN
            UPDATE calls
            SET remote_jobs = coalesce(remote_jobs, '{}') || jsonb_build_object(s.part, s.remote_job),
                request_id = concat_ws(', ', request_id, s.remote_job ->> 'id')
            WHERE generation_id = s.id AND number = s.attempt
              AND remote_jobs -> s.part IS DISTINCT FROM s.remote_job;
        ELSE
            lost := lost || place;
            -- If an earlier call saved it and lost its answer, another worker may be polling it.
            IF NOT EXISTS (SELECT FROM calls WHERE generation_id = s.id AND number = s.attempt
                                               AND remote_jobs -> s.part = s.remote_job) THEN
                PERFORM disown(s.provider, s.key_id, s.remote_job);
            END IF;
        END IF;
        place := place + 1;
    END LOOP;
    RETURN to_json(lost);
END $$;

-- Leaves polled jobs for the next claim, and a peer's for the server that it goes to. One that nobody
-- resumes expires, and is looked at again.
-- Returns the places, from 0, of the leases that were not held.
CREATE FUNCTION hand_back(ids uuid[], tokens uuid[], useless_keys text[]) RETURNS json
LANGUAGE plpgsql AS $$
DECLARE
    lost integer[] := '{}';
BEGIN
    FOR place IN 1 .. cardinality(ids) LOOP
        UPDATE leases
        SET token = NULL, useless_key = useless_keys[place],
            expires_at = clock_timestamp() + coalesce(
                (SELECT make_interval(secs => (config ->> 'grace')::float8) FROM providers
                 WHERE name = provider AND peer IS NOT NULL),
                least(duration, '15 s'))
        WHERE id = ids[place] AND token = tokens[place] AND (polled OR peer IS NOT NULL);
        IF NOT FOUND THEN
            lost := lost || place - 1;
        END IF;
    END LOOP;
    PERFORM pg_notify('orchestrator_work', '');
    RETURN to_json(lost);
END $$;

-- Gives unheld leases to a worker. They are paid for, so no breaker or limit stands in the way.
CREATE FUNCTION resume_polled(
    worker_name text, new_token uuid, period interval, slots integer, advert jsonb, only_job uuid
) RETURNS leases[] LANGUAGE plpgsql AS $$
DECLARE
    resumed leases[];
BEGIN
    WITH taken AS (
        UPDATE leases l
        SET token = new_token, duration = period, expires_at = clock_timestamp() + period,
            granted_in = this_database()
        WHERE id = ANY (ARRAY(
            SELECT id FROM leases
            WHERE token IS NULL AND polled AND id = coalesce(only_job, id)
              AND advert -> 'keys' ->> provider <> coalesce(useless_key, '')
              AND (advert -> 'routes' = 'null' OR advert -> 'routes' ? (
                  SELECT s.spec ->> 'route' FROM snapshots s
                  WHERE s.id = split_part(lane, ':', 1)::integer))
            ORDER BY started_at LIMIT slots FOR UPDATE SKIP LOCKED))
        RETURNING l)
    SELECT coalesce(array_agg(l), '{}') INTO resumed FROM taken;
    -- settle() knows a repeat of itself by the attempt's token.
    FOR i IN 1 .. cardinality(resumed) LOOP
        UPDATE calls SET token = new_token, worker = worker_name
        WHERE generation_id = resumed[i].id AND number = resumed[i].attempts;
    END LOOP;
    RETURN resumed;
END $$;

-- The remote jobs to cancel now. Each is due again later, in case its cancel fails. The key that
-- submitted one gets the first try, since another may be another account's.
CREATE FUNCTION take_unwanted(keys jsonb, most integer) RETURNS json LANGUAGE plpgsql AS $$
DECLARE
    taken json[];
BEGIN
    WITH due AS (
        UPDATE unwanted SET due_at = now() + least(greatest(now() - since, '2 s'), '5 min')
        WHERE ctid = ANY (ARRAY(
            SELECT ctid FROM unwanted
            WHERE due_at <= now() AND keys ? provider
              AND (keys ->> provider = key_id OR since < now() - interval '1 s')
            ORDER BY due_at LIMIT most FOR UPDATE SKIP LOCKED))
        RETURNING json_build_object('provider', provider, 'key_id', key_id,
                                    'remote_job', remote_job) AS job)
    SELECT coalesce(array_agg(job), '{}') INTO taken FROM due;
    RETURN to_json(taken);
END $$;
