-- The routes file as the database holds it, and what operators set beside it.

CREATE FUNCTION current_config() RETURNS jsonb LANGUAGE sql STABLE
RETURN jsonb_build_object(
    'providers', (SELECT coalesce(jsonb_object_agg(name, config), '{}') FROM providers),
    'routes', (SELECT coalesce(jsonb_object_agg(r.name, s.spec), '{}')
               FROM routes r JOIN snapshots s ON s.id = r.snapshot_id),
    'webhooks', (SELECT coalesce(jsonb_object_agg(name, config), '{}') FROM webhooks),
    'owners', (SELECT coalesce(jsonb_object_agg(owner, jsonb_build_object(
                   'max_running', nullif(max_running, 'Infinity'),
                   'max_queued', nullif(max_queued, 'Infinity'),
                   'daily_budget', nullif(daily_budget, 'Infinity')::text)), '{}')
               FROM owner_limits WHERE from_file));

CREATE FUNCTION look_again_at_all() RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM look_again(ARRAY(SELECT DISTINCT owner FROM lines)), pg_notify('orchestrator_work', '');
END $$;

-- What a configuration does, or fails to do, that its own text does not show.
CREATE FUNCTION apply_warnings(old jsonb, new jsonb) RETURNS text[] LANGUAGE plpgsql AS $$
BEGIN
    RETURN ARRAY(
        SELECT format('routes.%s: its retention erases %s of its finished jobs at once', name, past)
        FROM jsonb_each(new -> 'routes') entry (name, spec), LATERAL (
            SELECT count(*) AS past FROM generations WHERE route = name COLLATE "C"
               AND NOT awaits_delivery(id)
               AND finished_at < now() - make_interval(secs => (spec ->> 'retention')::float8)) expiring
        WHERE spec -> 'retention' IS DISTINCT FROM old -> 'routes' -> name -> 'retention' AND past > 0
        UNION ALL
        SELECT format('owners.%s: what `orchestrator limits` or set_limits has set still wins', key)
        FROM jsonb_each(new -> 'owners')
        WHERE value IS DISTINCT FROM old -> 'owners' -> key
          AND EXISTS (SELECT FROM owner_limits WHERE owner = key COLLATE "C" AND NOT from_file)
        UNION ALL
        SELECT format('webhooks.%s: removing it drops %s of its deliveries, unsent', name, unsent)
        FROM webhooks, LATERAL (SELECT count(*) AS unsent FROM deliveries WHERE webhook = name) backlog
        WHERE NOT new -> 'webhooks' ? name AND unsent > 0);
END $$;

-- Replaces the configuration. Returns the `old` one and `warnings`, or the `problem` that stopped it.
CREATE FUNCTION apply_config(new jsonb, dry_run boolean) RETURNS jsonb LANGUAGE plpgsql AS $$
DECLARE
    old jsonb;
    problem text;
    answer jsonb;
BEGIN
    PERFORM pg_advisory_xact_lock(hashtext('orchestrator.apply'));
    old := current_config();
    problem := price_problem(new, new @? '$.owners.*.daily_budget ? (@ != null)' OR EXISTS (
        SELECT FROM owner_limits WHERE daily_budget < 'Infinity' AND NOT from_file));
    answer := jsonb_build_object('old', old, 'problem', problem, 'warnings', apply_warnings(old, new));
    IF dry_run OR problem IS NOT NULL THEN
        RETURN answer;
    END IF;
    -- First, since dropping a backlog takes time, and from here on settle() may have to wait.
    PERFORM apply_webhooks(new -> 'webhooks');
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

    -- An entry is whole: what it leaves out is not taken from the default's.
    DELETE FROM owner_limits WHERE from_file;
    INSERT INTO owner_limits
    SELECT key, true, coalesce(value ->> 'max_running', 'Infinity')::numeric,
           coalesce(value ->> 'max_queued', 'Infinity')::numeric,
           coalesce(value ->> 'daily_budget', 'Infinity')::numeric
    FROM jsonb_each(new -> 'owners');

    IF old - 'routes' - 'webhooks' <> new - 'routes' - 'webhooks' THEN
        PERFORM look_again_at_all();
    END IF;
    PERFORM pg_notify('orchestrator_fleet', '');
    RETURN answer;
END $$;

-- Changes the limits that `changes` names, where null goes back to the routes file's. Returns the
-- problem that stopped it, if any.
CREATE FUNCTION set_limits(of_owner text, changes jsonb) RETURNS text LANGUAGE plpgsql AS $$
DECLARE
    problem text;
BEGIN
    PERFORM pg_advisory_xact_lock_shared(hashtext('orchestrator.apply'));
    IF (changes ->> 'daily_budget')::numeric < 'Infinity' THEN
        problem := price_problem(jsonb_build_object('routes', (
            SELECT jsonb_object_agg(r.name, s.spec) FROM routes r JOIN snapshots s ON s.id = r.snapshot_id
        )), true);
        IF problem IS NOT NULL THEN
            RETURN problem;
        END IF;
    END IF;
    INSERT INTO owner_limits AS old
    SELECT of_owner, false, max_running, max_queued, daily_budget
    FROM jsonb_populate_record(NULL::owner_limits, changes)
    ON CONFLICT (owner, from_file) DO UPDATE SET (max_running, max_queued, daily_budget) = (
        SELECT max_running, max_queued, daily_budget FROM jsonb_populate_record(old, changes));
    DELETE FROM owner_limits WHERE owner = of_owner AND NOT from_file
                               AND coalesce(max_running, max_queued, daily_budget) IS NULL;
    IF of_owner = 'default' THEN
        PERFORM look_again_at_all();
    ELSE
        PERFORM look_again(ARRAY[of_owner]), pg_notify('orchestrator_work', '');
    END IF;
    RETURN NULL;
END $$;

CREATE FUNCTION describe_limits(of_owner text) RETURNS json LANGUAGE plpgsql AS $$
BEGIN
    RETURN (SELECT json_build_object(
        'owner', of_owner, 'max_running', l.max_running, 'max_queued', l.max_queued,
        'daily_budget', l.daily_budget::text, 'spent_today', trim_scale(p.spent)::text,
        'reserved', trim_scale(p.reserved)::text,
        'overridden', ARRAY(
            SELECT DISTINCT key FROM owner_limits o, jsonb_each(jsonb_strip_nulls(to_jsonb(o)))
            WHERE owner = ANY (ARRAY[of_owner, (
                      SELECT 'default' WHERE NOT EXISTS (
                          SELECT FROM owner_limits WHERE owner = of_owner AND from_file))])
              AND NOT from_file AND key NOT IN ('owner', 'from_file')
            ORDER BY key),
        'running', (SELECT count(*) FROM leases WHERE owner = of_owner),
        'queued', (SELECT count(*) FROM queue WHERE owner = of_owner))
    FROM limits_of(of_owner) l, owner_purse(of_owner) p);
END $$;
