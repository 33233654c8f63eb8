-- OpenAI's clients repeat a request by themselves, with no key, and say only that it is a retry.
-- So each request is on record until its answer has gone out.

-- Gives the key for the request's job. A retry gets that of an equal request that is unanswered,
-- and no two retries of one round get the same.
CREATE FUNCTION await_answer(
    of_owner text, given_key text, its_digest bytea, its_retries integer, its_holder uuid
) RETURNS text LANGUAGE plpgsql AS $$
DECLARE
    chosen text := given_key;
BEGIN
    SET LOCAL synchronous_commit = off;  -- The enqueue that follows flushes it.
    IF chosen IS NULL AND its_retries > 0 THEN
        SELECT key INTO chosen FROM unanswered WHERE digest = its_digest AND retries < its_retries
        ORDER BY since LIMIT 1 FOR UPDATE SKIP LOCKED;
    END IF;
    chosen := coalesce(chosen, 'request:' || its_holder);
    INSERT INTO unanswered
    VALUES (of_owner, chosen, CASE WHEN given_key IS NULL THEN its_digest END, its_retries, its_holder,
            clock_timestamp())
    ON CONFLICT (owner, key) DO UPDATE SET retries = excluded.retries, holder = excluded.holder;
    RETURN chosen;
END $$;

CREATE FUNCTION answered(of_owner text, its_key text, its_holder uuid) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    SET LOCAL synchronous_commit = off;
    DELETE FROM unanswered WHERE owner = of_owner AND key = its_key AND holder = its_holder;
END $$;

-- For a caller that has gone. Cancels its job, unless that has started or a retry waits for it.
CREATE FUNCTION give_up_on(job uuid, of_owner text, its_key text, its_holder uuid) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    PERFORM FROM unanswered WHERE owner = of_owner AND key = its_key AND holder = its_holder FOR UPDATE;
    IF FOUND AND EXISTS (SELECT FROM queue WHERE id = job AND spent = 0 FOR UPDATE) THEN
        DELETE FROM unanswered WHERE owner = of_owner AND key = its_key;
        PERFORM stop_jobs(ARRAY[job], 'cancelled', NULL);
    END IF;
END $$;
