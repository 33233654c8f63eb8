-- How a worker gets the requests of the jobs that it has claimed.

-- Each as text, which the job's own run parses. Requests above `most_bytes` are left out.
CREATE FUNCTION requests_of(held leases[], most_bytes integer) RETURNS TABLE (job uuid, work text)
LANGUAGE plpgsql AS $$
BEGIN
    RETURN QUERY
    SELECT l.id, json_build_object(
        'owner', g.owner, 'prompt', prompt, 'params', params, 'inputs', inputs, 'mask', mask,
        'traceparent', traceparent,
        'remote_jobs', (SELECT remote_jobs FROM calls
                        WHERE l.polled AND generation_id = l.id AND number = l.attempts),
        'watched', (SELECT true FROM watchers WHERE generation_id = l.id LIMIT 1) IS TRUE)::text
    FROM unnest(held) l, LATERAL (SELECT * FROM generations WHERE id = l.id LIMIT 1) g
    WHERE (octet_length(prompt) + pg_column_size(params) > most_bytes) IS NOT TRUE;
END $$;

-- Sent with a claim's answer, which saves a round trip. NULL unless there is so little that it fits
-- in a socket's buffer, since a frozen worker would otherwise hold the claim's lock.
CREATE FUNCTION small_work(started leases[]) RETURNS json LANGUAGE plpgsql AS $$
BEGIN
    IF cardinality(started) NOT BETWEEN 1 AND 64 THEN
        RETURN NULL;
    END IF;
    RETURN (SELECT json_object_agg(job, work) FROM requests_of(started, 4000)
            HAVING count(*) = cardinality(started) AND sum(octet_length(work)) < 32000);
END $$;

-- Each row is a job's id, and then its request.
CREATE FUNCTION load_work(ids uuid[], held_by uuid) RETURNS SETOF text LANGUAGE plpgsql AS $$
BEGIN
    RETURN QUERY SELECT job || work FROM requests_of(
        ARRAY(SELECT l FROM leases l WHERE id = ANY (ids) AND token = held_by), NULL);
END $$;
