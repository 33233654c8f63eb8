-- Ends jobs from outside: a cancel, or a time limit.

CREATE FUNCTION why_overdue(job queue, members_say text) RETURNS text LANGUAGE plpgsql AS $$
BEGIN
    RETURN 'its time ran out in the queue: ' || coalesce(
        CASE WHEN any_owner_limit() OR any_budget() THEN holdup(job, affordable_lane(job)) ->> 'reason' END,
        members_say);
END $$;

-- Fails queued jobs, with no `code` where they are overdue. The last attempt's code wins where it is
-- the caller's to mend.
CREATE FUNCTION fail_queued(ids uuid[], code text, message text) RETURNS integer
LANGUAGE plpgsql AS $$
DECLARE
    job queue;
    last calls;
    line text[];
    why text := message;
    failed uuid[] := '{}';
    owners text[] := '{}';
BEGIN
    FOR job IN DELETE FROM queue WHERE id = ANY (ids) RETURNING * LOOP
        IF line IS DISTINCT FROM ARRAY[job.owner, job.quotes::text] THEN
            line := ARRAY[job.owner, job.quotes::text];
            owners := owners || job.owner;
            why := CASE WHEN code IS NULL THEN why_overdue(job, message) ELSE message END;
        END IF;
        SELECT * INTO last FROM calls WHERE generation_id = job.id AND number = job.attempts;
        UPDATE generations
        SET final_status = 'failed', finished_at = clock_timestamp(), error = jsonb_build_object(
            'code', CASE WHEN last.error ->> 'code' = 'invalid_request' THEN 'invalid_request'
                         WHEN code IS NOT NULL THEN code
                         WHEN job.expires_at < job.deadline THEN 'queue_timeout'
                         ELSE 'deadline_exceeded' END,
            'message', concat(why, '; the last attempt was ' || (last.error ->> 'code') || ' at '
                                       || last.provider || ': ' || (last.error ->> 'message')))
        WHERE id = job.id;
        failed := failed || job.id;
    END LOOP;
    PERFORM announce_finished(failed), look_again(owners);
    RETURN cardinality(failed);
END $$;

-- Closes the attempt of a lease that was just deleted, and has its call stopped.
CREATE FUNCTION stop_attempt(l leases) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    UPDATE calls
    SET outcome = 'cancelled', latency_ms = extract(epoch FROM clock_timestamp() - started_at) * 1000
    WHERE generation_id = l.id AND number = l.attempts;
    INSERT INTO hangups SELECT l.id, l.provider, l.expires_at FROM providers
    WHERE name = l.provider AND config ->> 'max_concurrency' IS NOT NULL AND l.token IS NOT NULL;
    PERFORM pg_notify('orchestrator_cancel', l.id::text), disown_attempt(l), abandon_uploads(l);
END $$;

-- Ends jobs whose rows the caller has locked, queued or running.
CREATE FUNCTION stop_jobs(ids uuid[], status text, cause jsonb) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    owners text[];
    ended leases[];
BEGIN
    WITH gone AS (DELETE FROM queue WHERE id = ANY (ids) RETURNING owner)
    SELECT array_agg(owner) INTO owners FROM gone;
    WITH gone AS (DELETE FROM leases l WHERE id = ANY (ids) RETURNING l)
    SELECT coalesce(array_agg(l), '{}') INTO ended FROM gone;
    PERFORM stop_attempt(ended[i]) FROM generate_subscripts(ended, 1) i;
    UPDATE generations SET final_status = status, finished_at = clock_timestamp(), error = cause
    WHERE id = ANY (ids);
    -- The job behind one that was over budget may be cheaper.
    PERFORM announce_finished(ids), look_again(owners), pg_notify('orchestrator_work', '');
    IF ended <> '{}' THEN
        PERFORM enter_in_ledger(ended);
    END IF;
END $$;

CREATE FUNCTION cancel(job uuid, of_owner text) RETURNS json LANGUAGE plpgsql AS $$
BEGIN
    -- The row may be on its way from one table to the other, so look until it is found.
    WHILE EXISTS (SELECT FROM generations
                  WHERE id = job AND owner = coalesce(of_owner, owner) AND final_status IS NULL)
    LOOP
        IF EXISTS (SELECT FROM queue WHERE id = job FOR UPDATE)
            OR EXISTS (SELECT FROM leases WHERE id = job FOR UPDATE)
        THEN
            PERFORM stop_jobs(ARRAY[job], 'cancelled', NULL);
        END IF;
    END LOOP;
    RETURN describe(job, of_owner);
END $$;

-- Cancels those that it can lock at once, since waiting with others locked could deadlock.
-- Returns the rest.
CREATE FUNCTION cancel_unlocked(ids uuid[]) RETURNS json LANGUAGE plpgsql AS $$
DECLARE
    locked uuid[] := ARRAY(SELECT id FROM queue WHERE id = ANY (ids) FOR UPDATE SKIP LOCKED)
        || ARRAY(SELECT id FROM leases WHERE id = ANY (ids) FOR UPDATE SKIP LOCKED);
BEGIN
    PERFORM stop_jobs(locked, 'cancelled', NULL);
    RETURN to_json(ARRAY(SELECT unnest(ids) EXCEPT SELECT unnest(locked)));
END $$;

CREATE FUNCTION stop_overdue() RETURNS integer LANGUAGE plpgsql AS $$
DECLARE
    overdue uuid[] := ARRAY(
        SELECT id FROM leases WHERE deadline <= clock_timestamp() LIMIT 1000 FOR UPDATE SKIP LOCKED);
BEGIN
    IF overdue <> '{}' THEN
        PERFORM stop_jobs(overdue, 'failed',
            '{"code": "deadline_exceeded", "message": "its time ran out during an attempt"}');
    END IF;
    RETURN cardinality(overdue);
END $$;
