-- A restored database names the objects of the one that it was dumped from, which may live on.

-- Stored with the row of `installation`. A restore writes that row in another transaction, and a
-- database made from a template has another oid. A restart or a failover changes neither.
CREATE FUNCTION new_stamp() RETURNS text LANGUAGE sql
RETURN (SELECT oid FROM pg_database WHERE datname = current_database())::text
    || ' ' || pg_current_xact_id()::xid::text;

-- True until it is told whether it is the original or a copy.
CREATE FUNCTION is_restored() RETURNS boolean LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN EXISTS (SELECT FROM installation i, pg_database d
                   WHERE i.id AND d.datname = current_database()
                     AND i.stamp <> d.oid::text || ' ' || i.xmin::text);
END $$;

CREATE FUNCTION first_own_job() RETURNS uuid LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN CASE WHEN is_restored() THEN 'ffffffff-ffff-ffff-ffff-ffffffffffff'
                ELSE first_id_at(coalesce((SELECT copied_at FROM installation WHERE id), 'epoch')) END;
END $$;

CREATE FUNCTION become(of_store text, copy_since timestamptz) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO installation VALUES (true, of_store, new_stamp(), copy_since)
    ON CONFLICT (id) DO UPDATE
    SET storage_url = excluded.storage_url, stamp = excluded.stamp, copied_at = excluded.copied_at;
    UPDATE litter SET due_at = now() WHERE due_at = 'infinity';
END $$;

CREATE FUNCTION become_original(of_store text) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM become(of_store, NULL);
END $$;

-- Drops all that the original will do, or has done. No provider or webhook hears of it.
CREATE FUNCTION become_copy(of_store text) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM pg_advisory_xact_lock(hashtext('orchestrator.claim'));
    PERFORM become(of_store, clock_timestamp()), apply_webhooks('{}');
    PERFORM stop_jobs(ARRAY(SELECT id FROM queue FOR UPDATE) || ARRAY(SELECT id FROM leases FOR UPDATE),
                      'cancelled', NULL);
    DELETE FROM unwanted;
    DELETE FROM hangups;
END $$;
