-- Erasure, and the records by which objects are deleted. A row of `litter` names a folder of the
-- store that no job needs; nothing is ever deleted because no row names it.

-- Differs in every copy of this database, and after a restart, which cannot be told from a copy.
-- What never finished here may have finished in the original, which shares the store.
CREATE FUNCTION this_database() RETURNS bigint LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN hashtextextended(concat_ws(
        ' ', extract(epoch FROM pg_postmaster_start_time()), current_database(),
        'orchestrator.leases'::regclass::oid), 0);
END $$;

CREATE FUNCTION add_litter(job uuid, of_owner text, of_part text, may_grow boolean) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO litter VALUES (job, of_part, of_owner, may_grow, now(), now()) ON CONFLICT DO NOTHING;
END $$;

-- For a lease that was taken from its worker, which may be uploading, or may have died doing so.
CREATE FUNCTION abandon_uploads(l leases) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    IF l.token IS NOT NULL AND l.granted_in = this_database() AND spec_of(l.lane) ->> 'kind' = 'image' THEN
        PERFORM add_litter(l.id, l.owner, l.token::text, true);
    END IF;
END $$;

-- Held, shared, by an enqueue with inputs until its transaction ends. Owners share a few locks,
-- since a transaction can hold only so many.
CREATE FUNCTION upload_lock(owner text) RETURNS bigint LANGUAGE sql IMMUTABLE
RETURN hashtextextended('orchestrator.upload.' || (hashtext(owner COLLATE "C") & 63)::text, 0);

-- Says whether the job's inputs are still there. From here on, they stay until its fate is known.
CREATE FUNCTION keep_upload(job uuid, of_owner text) RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    PERFORM pg_advisory_xact_lock_shared(upload_lock(of_owner));
    -- By its id, since the caller's snapshot may be older than the upload's row.
    RETURN job > first_id_at(clock_timestamp() - interval '23 h')
        AND NOT EXISTS (SELECT FROM litter WHERE generation_id = job);
END $$;

CREATE FUNCTION begin_uploads(ids uuid[], owners text[]) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO uploads SELECT id, owner, this_database(), now() + interval '1 day'
    FROM unnest(ids, owners) planned (id, owner);
END $$;

-- An upload whose enqueue has ended without making its job is litter.
CREATE FUNCTION judge_upload(u uploads, erasing boolean) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    IF NOT EXISTS (SELECT FROM generations WHERE id = u.generation_id) THEN
        IF NOT erasing AND u.begun_in <> this_database() THEN
            UPDATE uploads SET due_at = 'infinity' WHERE generation_id = u.generation_id;
            RETURN;
        ELSIF NOT pg_try_advisory_xact_lock(upload_lock(u.owner)) THEN
            UPDATE uploads SET due_at = now() + interval '2 s', begun_in = this_database()
            WHERE generation_id = u.generation_id;
            RETURN;
        -- It may have committed just before the lock was free.
        ELSIF NOT EXISTS (SELECT FROM generations WHERE id = u.generation_id) THEN
            PERFORM add_litter(u.generation_id, u.owner, 'inputs', true);
        END IF;
    END IF;
    DELETE FROM uploads WHERE generation_id = u.generation_id;
END $$;

-- Deletes finished jobs, and records their folders. Says how many there were.
CREATE FUNCTION erase_jobs(ids uuid[]) RETURNS integer LANGUAGE plpgsql AS $$
DECLARE
    erased uuid[];
BEGIN
    WITH gone AS (
        DELETE FROM generations WHERE id = ANY (ARRAY(
            SELECT id FROM generations WHERE id = ANY (ids) ORDER BY id FOR UPDATE))
          AND (final_status IS NULL) IS FALSE  -- Not in the words of an index, to keep off it.
        RETURNING id, owner, snapshot_id, inputs, finished_at
    ), folders AS (
        INSERT INTO litter
        SELECT id, 'inputs', owner, false, now(), now() FROM gone WHERE inputs <> '[]'
        UNION ALL
        SELECT id, 'outputs', owner, cut_short AND finished_at > now() - interval '1 day', now(), now()
        FROM gone, LATERAL (SELECT bool_or(outcome IN ('cancelled', 'unknown')) AS cut_short
                            FROM calls WHERE generation_id = gone.id) attempts
        WHERE cut_short IS NOT NULL
          AND (SELECT spec ->> 'kind' FROM snapshots WHERE id = gone.snapshot_id) = 'image'
        ON CONFLICT DO NOTHING
    )
    SELECT coalesce(array_agg(id), '{}') INTO erased FROM gone;
    DELETE FROM calls WHERE generation_id = ANY (erased);
    DELETE FROM deliveries WHERE generation_id = ANY (erased);
    DELETE FROM watchers WHERE generation_id = ANY (erased);
    DELETE FROM waiters WHERE generation_id = ANY (erased);
    -- A provider's error may quote the prompt. In the order that settle() locks them.
    UPDATE circuits SET error = jsonb_build_object('code', error -> 'code', 'message', 'erased')
    WHERE (provider, model, key_id) IN (
        SELECT provider, model, key_id FROM circuits WHERE (error ->> 'job')::uuid = ANY (erased)
        ORDER BY provider, model, key_id FOR UPDATE);
    RETURN cardinality(erased);
END $$;

-- Erases a batch of the owner's finished jobs. With none left, it gives up the owner's uploads.
CREATE FUNCTION erase_owner(of_owner text) RETURNS json LANGUAGE plpgsql AS $$
DECLARE
    ids uuid[] := ARRAY(SELECT id FROM generations WHERE owner = of_owner AND finished_at IS NOT NULL
                        ORDER BY final_status, id LIMIT 2000);
    u uploads;
BEGIN
    IF ids = '{}' THEN
        FOR u IN SELECT * FROM uploads WHERE owner = of_owner ORDER BY generation_id FOR UPDATE LOOP
            PERFORM judge_upload(u, true);
        END LOOP;
        RETURN 'null';
    END IF;
    RETURN to_json(erase_jobs(ids));
END $$;

-- What names an owner once its jobs are gone. Its usage is added to that of `heir`, so that owners'
-- totals still add up to providers'.
CREATE FUNCTION erase_account(of_owner text, heir text) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM pg_advisory_xact_lock(hashtext('orchestrator.claim'));
    DELETE FROM lines WHERE owner = of_owner AND NOT EXISTS (SELECT FROM queue WHERE owner = of_owner);
    DELETE FROM turns WHERE owner = of_owner;
    DELETE FROM unanswered WHERE owner = of_owner;
    DELETE FROM api_keys WHERE owner = of_owner;
    WITH gone AS (DELETE FROM ledger WHERE owner = of_owner RETURNING *)
    INSERT INTO ledger AS total
    SELECT heir, day, provider, attempts, outputs, input_tokens, output_tokens, known, estimated,
           possibly_billed, unpriced
    FROM gone
    ON CONFLICT (owner, day, provider) DO UPDATE
    SET attempts = total.attempts + excluded.attempts, outputs = total.outputs + excluded.outputs,
        input_tokens = total.input_tokens + excluded.input_tokens,
        output_tokens = total.output_tokens + excluded.output_tokens,
        known = total.known + excluded.known, estimated = total.estimated + excluded.estimated,
        possibly_billed = total.possibly_billed + excluded.possibly_billed,
        unpriced = total.unpriced + excluded.unpriced;
END $$;

-- Erases a batch of the jobs that have outlived their route's retention, as it is set now. Those
-- that a webhook awaits stay, and may be very many, so each call goes on from where the last ended.
CREATE FUNCTION erase_expired() RETURNS integer LANGUAGE plpgsql AS $$
DECLARE
    page record;
    free uuid[];
    ids uuid[] := '{}';
    places jsonb := '{}';
    erased integer;
BEGIN
    FOR page IN
        SELECT r.name, r.swept_to, old.*
        FROM routes r, LATERAL (SELECT spec FROM snapshots WHERE id = r.snapshot_id) s, LATERAL (
            SELECT array_agg(id) AS jobs, count(*) = 500 AS is_full, max(finished_at) AS last FROM (
                SELECT id, finished_at FROM generations
                WHERE route = r.name AND finished_at > coalesce(r.swept_to, '-infinity')
                  AND finished_at < now() - make_interval(secs => (s.spec ->> 'retention')::float8)
                ORDER BY finished_at LIMIT 500) oldest) old
        WHERE s.spec ->> 'retention' IS NOT NULL
    LOOP
        free := ARRAY(SELECT id FROM generations WHERE id = ANY (page.jobs) AND NOT awaits_delivery(id)
                      FOR UPDATE SKIP LOCKED);
        ids := ids || free;
        IF page.is_full AND cardinality(free) < cardinality(page.jobs) THEN
            places := places || jsonb_build_object(page.name, page.last);
        ELSIF NOT page.is_full AND page.swept_to IS NOT NULL THEN
            places := places || jsonb_build_object(page.name, NULL);
        END IF;
    END LOOP;
    erased := CASE WHEN ids = '{}' THEN 0 ELSE erase_jobs(ids) END;
    -- Last, and without waiting, or this could deadlock with apply_config().
    UPDATE routes SET swept_to = (places ->> name)::timestamptz
    WHERE name = ANY (ARRAY(SELECT name FROM routes WHERE places ? name FOR UPDATE SKIP LOCKED));
    RETURN erased;
END $$;

-- The folders to empty now. Each is due again in a minute, in case that fails. Those that another
-- database may need are put aside, in case this one takes its place.
CREATE FUNCTION take_litter(most integer) RETURNS json LANGUAGE plpgsql AS $$
DECLARE
    u uploads;
    judged integer := 0;
    taken json[];
    looked_at integer;
    first_own uuid := first_own_job();
BEGIN
    FOR u IN SELECT * FROM uploads WHERE due_at <= now() ORDER BY due_at LIMIT most FOR UPDATE SKIP LOCKED
    LOOP
        PERFORM judge_upload(u, false);
        judged := judged + 1;
    END LOOP;
    WITH due AS (
        UPDATE litter
        SET due_at = CASE WHEN generation_id >= first_own THEN now() + interval '1 min' ELSE 'infinity' END
        WHERE ctid = ANY (ARRAY(
            SELECT ctid FROM litter WHERE due_at <= now() ORDER BY due_at LIMIT most
            FOR UPDATE SKIP LOCKED))
        RETURNING json_build_object('job', generation_id, 'part', part, 'owner', owner) AS folder,
                  generation_id >= first_own AS is_own)
    SELECT coalesce(array_agg(folder) FILTER (WHERE is_own), '{}'), count(*) INTO taken, looked_at FROM due;
    RETURN json_build_object('folders', taken, 'more', most IN (judged, looked_at),
                             'restored', is_restored());
END $$;

-- A folder that an upload may still reach is emptied again, ever less often, for a day.
CREATE FUNCTION litter_swept(ids uuid[], parts text[]) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    swept tid[] := ARRAY(
        SELECT l.ctid FROM unnest(ids, parts) done (id, part), LATERAL (
            SELECT ctid FROM litter WHERE generation_id = done.id AND part = done.part COLLATE "C"
            FOR UPDATE SKIP LOCKED) l);
BEGIN
    DELETE FROM litter WHERE ctid = ANY (swept) AND (NOT may_grow OR since < now() - interval '1 day');
    UPDATE litter SET due_at = now() + greatest(now() - since, '1 s') WHERE ctid = ANY (swept);
END $$;
