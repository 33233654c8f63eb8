-- OpenAI's clients repeat a request by themselves, with no key, and say only that it is a retry.
-- So each request is on record until its answer has gone out.

-- Gives the key for the request's job. A retry gets that of an equal request that is unanswered,
-- and no two retries of one round get the same. One whose caller is not known to have left comes
-- last: its server may have died, but it may also be another caller's.
CREATE FUNCTION await_answer(
    of_owner text, given_key text, its_digest bytea, its_retries integer, its_holder uuid
) RETURNS text LANGUAGE plpgsql AS $$
DECLARE
    chosen text := given_key;
BEGIN
    SET LOCAL synchronous_commit = off;  -- The enqueue that follows flushes it.
    IF chosen IS NULL AND its_retries > 0 THEN
        -- Equal retries take turns, and wait for a row that a hang-up has locked. To skip it is to buy again.
        PERFORM pg_advisory_xact_lock(hashtextextended(encode(its_digest, 'hex'), 0));
        SELECT key INTO chosen FROM unanswered
        WHERE digest = its_digest AND retries < its_retries
          AND coalesce(left_at > now() - interval '5 min', since > now() - interval '1 h')
        ORDER BY left_at IS NULL, retries DESC, left_at DESC, since DESC LIMIT 1 FOR UPDATE;
    END IF;
    chosen := coalesce(chosen, 'request:' || its_holder);
    INSERT INTO unanswered
    VALUES (of_owner, chosen, CASE WHEN given_key IS NULL THEN its_digest END, its_retries, its_holder,
            clock_timestamp())
    ON CONFLICT (owner, key) DO UPDATE
    SET retries = excluded.retries, holder = excluded.holder, since = excluded.since, left_at = NULL;
    RETURN chosen;
END $$;

CREATE FUNCTION answered(of_owner text, its_key text, its_holder uuid) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    SET LOCAL synchronous_commit = off;
    DELETE FROM unanswered WHERE owner = of_owner AND key = its_key AND holder = its_holder;
END $$;

-- For a caller that has gone, and may retry. Cancels its job, if it has one that has not started and
-- that no retry waits for.
CREATE FUNCTION give_up_on(job uuid, of_owner text, its_key text, its_holder uuid) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    UPDATE unanswered SET left_at = clock_timestamp()
    WHERE owner = of_owner AND key = its_key AND holder = its_holder;
    IF FOUND AND EXISTS (SELECT FROM queue WHERE id = job AND spent = 0 FOR UPDATE) THEN
        -- The row stays under an unused key, or its retry would look for another's.
        UPDATE unanswered SET key = 'request:' || gen_random_uuid() WHERE owner = of_owner AND key = its_key;
        PERFORM stop_jobs(ARRAY[job], 'cancelled', NULL);
    END IF;
END $$;

-- For an attempt whose text has begun to go out, in a protocol that cannot take it back.
CREATE FUNCTION make_last_attempt(job uuid, attempt integer) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    SET LOCAL synchronous_commit = off;
    UPDATE leases SET is_last = true WHERE id = job AND attempts = attempt;
END $$;
