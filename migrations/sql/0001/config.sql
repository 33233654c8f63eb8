-- The routes file, as the database holds it.

CREATE FUNCTION current_config() RETURNS jsonb LANGUAGE sql STABLE
RETURN jsonb_build_object(
    'providers', (SELECT coalesce(jsonb_object_agg(name, config), '{}') FROM providers),
    'routes', (SELECT coalesce(jsonb_object_agg(r.name, s.spec), '{}')
               FROM routes r JOIN snapshots s ON s.id = r.snapshot_id),
    'owners', (SELECT coalesce(jsonb_object_agg(owner, to_jsonb(o) - 'owner'), '{}')
               FROM owner_limits o));

-- Replaces the configuration, and returns the one before.
CREATE FUNCTION apply_config(new jsonb) RETURNS jsonb LANGUAGE plpgsql AS $$
DECLARE
    old jsonb;
BEGIN
    PERFORM pg_advisory_xact_lock(hashtext('orchestrator.apply'));
    old := current_config();
    -- In the order that settle() takes them, or the two could deadlock.
    PERFORM FROM circuits ORDER BY provider, model, key_id FOR UPDATE;

    DELETE FROM providers WHERE NOT new -> 'providers' ? name;
    DELETE FROM circuits WHERE NOT new -> 'providers' ? provider;
    WITH changed AS (
        INSERT INTO providers AS p (name, config, revision)
        SELECT key, value, hashtext(value::text) FROM jsonb_each(new -> 'providers')
        ON CONFLICT (name) DO UPDATE SET config = excluded.config, revision = excluded.revision
        WHERE p.config <> excluded.config
        RETURNING name)
    -- The change may be the cure: probe at once, and ignore calls made with the old entry.
    UPDATE circuits
    SET probe_at = CASE WHEN probe_at IS NOT NULL THEN now() END, cooldown = NULL,
        changed_at = clock_timestamp(), recent = '{}', paused_at = NULL, paused_until = NULL
    WHERE provider IN (SELECT name FROM changed);

    INSERT INTO snapshots (digest, spec)
    SELECT sha256(jsonb_send(value)), value FROM jsonb_each(new -> 'routes')
    ON CONFLICT (digest) DO NOTHING;
    DELETE FROM routes;
    INSERT INTO routes (name, snapshot_id)
    SELECT key, s.id FROM jsonb_each(new -> 'routes')
    JOIN snapshots s ON s.digest = sha256(jsonb_send(value));

    DELETE FROM owner_limits;
    INSERT INTO owner_limits (owner, max_running)
    SELECT key, (value ->> 'max_running')::integer FROM jsonb_each(new -> 'owners');

    PERFORM pg_notify('orchestrator_fleet', '');
    RETURN old;
END $$;
