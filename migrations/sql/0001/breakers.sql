-- Circuit breakers. They move in the transaction that ends a lease, so that a result counts
-- once, only under its lease token, and before the job or the probe can be claimed again.
--
-- A provider and model has one circuit with the key id '*', for outages and rate limits, and one
-- for each API key, for faults of that key's account. A call needs both of its two closed.

CREATE FUNCTION open_circuit(c circuits, cause jsonb) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    wait interval := least(coalesce(c.cooldown * 2, '5 s'), '1 min');
BEGIN
    UPDATE circuits
    SET changed_at = clock_timestamp(), probe_at = clock_timestamp() + wait, cooldown = wait,
        recent = '{}', error = cause
    WHERE (provider, model, key_id) = (c.provider, c.model, c.key_id);
    PERFORM pg_notify('orchestrator_fleet', '');
END $$;

CREATE FUNCTION close_circuit(c circuits) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    UPDATE circuits SET changed_at = clock_timestamp(), probe_at = NULL, cooldown = NULL, error = NULL
    WHERE (provider, model, key_id) = (c.provider, c.model, c.key_id);
    PERFORM forget_replaced_keys(), pg_notify('orchestrator_fleet', '');
END $$;

-- A refused key is of no more interest once no worker holds it and another key works.
CREATE FUNCTION forget_replaced_keys() RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    DELETE FROM circuits WHERE ctid = ANY (ARRAY(
        SELECT c.ctid FROM circuits c
        WHERE c.key_id <> '*' AND c.probe_at IS NOT NULL
          AND NOT EXISTS (SELECT FROM workers w
                          WHERE w.keys ->> c.provider = c.key_id
                            AND NOT w.stopped AND w.seen_at > now() - interval '1 min')
          AND EXISTS (SELECT FROM circuits good
                      WHERE (good.provider, good.model) = (c.provider, c.model)
                        AND good.key_id <> '*' AND good.probe_at IS NULL
                        AND good.changed_at > c.changed_at)
        FOR UPDATE SKIP LOCKED));
END $$;

-- `recent` holds the last 20 results: the job's id for a failure, NULL for a success.
CREATE FUNCTION count_result(c circuits, failed_job uuid, cause jsonb) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    results uuid[] := array_prepend(failed_job, c.recent[:19]);
    failures uuid[] := array_remove(results, NULL);
    streak uuid[] := results[:coalesce(array_position(results, NULL) - 1, 20)];
BEGIN
    -- The failures of one job may be that job's own fault.
    IF failed_job IS NOT NULL AND (
        (cardinality(streak) >= 5 AND failed_job <> ANY (streak))
        OR (cardinality(failures) >= 10 AND failed_job <> ANY (failures))
    ) THEN
        PERFORM open_circuit(c, cause);
    ELSIF failures <> '{}' OR c.recent <> '{}' THEN
        UPDATE circuits SET recent = CASE WHEN failures = '{}' THEN '{}' ELSE results END
        WHERE (provider, model, key_id) = (c.provider, c.model, c.key_id);
    END IF;
END $$;

CREATE FUNCTION pause_circuit(c circuits, l leases, named_wait float8) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    wait interval;
BEGIN
    IF named_wait IS NOT NULL THEN
        wait := make_interval(secs => least(greatest(named_wait, 0.25), 600));
    ELSIF l.started_at < c.paused_at THEN
        RETURN;  -- It was in flight when this pause began, so it must not double it.
    ELSE
        wait := least(greatest((c.paused_until - c.paused_at) * 2, '1 s'), '1 min');
    END IF;
    UPDATE circuits
    SET paused_at = statement_timestamp(),
        paused_until = greatest(paused_until, statement_timestamp() + wait)
    WHERE (provider, model, key_id) = (c.provider, c.model, c.key_id);
    PERFORM pg_notify('orchestrator_fleet', '');
END $$;

-- Whether a success could change it.
CREATE FUNCTION has_memory(c circuits) RETURNS boolean LANGUAGE sql IMMUTABLE
RETURN c.recent <> '{}' OR c.paused_at IS NOT NULL;

-- Applies one attempt's result, where `cause` is NULL for a success.
CREATE FUNCTION record_result(l leases, cause jsonb, named_wait float8) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    code text := cause ->> 'code';
    transient boolean := code IN ('unavailable', 'timeout', 'bad_output');
    c circuits;
BEGIN
    cause := cause || jsonb_build_object('job', l.id);  -- So that it can be erased with the job.
    FOR c IN
        SELECT * FROM circuits
        WHERE provider = l.provider AND model = l.model AND key_id IN ('*', l.key_id)
          -- A success at a healthy provider locks and writes nothing.
          AND (cause IS NOT NULL OR l.probe OR has_memory(circuits))
        ORDER BY key_id FOR UPDATE
    LOOP
        IF code = 'rate_limited' AND c.key_id = '*' THEN
            PERFORM pause_circuit(c, l, named_wait);
        ELSIF cause IS NULL AND l.started_at > c.paused_until THEN
            UPDATE circuits SET paused_at = NULL, paused_until = NULL
            WHERE (provider, model, key_id) = (c.provider, c.model, c.key_id);
        END IF;

        -- Only calls made since the last transition count, and when open, only the probe.
        CONTINUE WHEN l.started_at < c.changed_at OR (c.probe_at IS NOT NULL AND NOT l.probe);
        IF code IN ('unauthorized', 'quota', 'model_not_found') AND c.key_id <> '*' THEN
            PERFORM open_circuit(c, cause);
        ELSIF c.probe_at IS NOT NULL AND cause IS NULL THEN
            PERFORM close_circuit(c);
        ELSIF c.probe_at IS NOT NULL AND transient THEN
            PERFORM open_circuit(c, cause);
        ELSIF c.probe_at IS NULL AND c.key_id = '*' AND (transient OR cause IS NULL) THEN
            PERFORM count_result(c, CASE WHEN transient THEN l.id END, cause);
        END IF;
    END LOOP;
END $$;

-- Makes the circuits for a key's first call. A key that arrives while a circuit is open may be
-- the cure, or another bad key: it gets one probe, at once.
CREATE FUNCTION add_circuits(of_provider text, of_model text, new_key text) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    cause jsonb := (SELECT error FROM circuits
                    WHERE provider = of_provider AND model = of_model AND probe_at IS NOT NULL
                    LIMIT 1);
BEGIN
    INSERT INTO circuits (provider, model, key_id, probe_at, error)
    VALUES (of_provider, of_model, '*', NULL, NULL),
           (of_provider, of_model, new_key, CASE WHEN cause IS NOT NULL THEN now() END, cause)
    ON CONFLICT DO NOTHING;
    IF cause IS NOT NULL THEN
        UPDATE circuits SET probe_at = now()
        WHERE (provider, model, key_id) = (of_provider, of_model, '*') AND probe_at IS NOT NULL;
        PERFORM pg_notify('orchestrator_fleet', '');
    END IF;
END $$;

-- Forgets a provider's faults and pauses. Calls that began earlier no longer count.
CREATE FUNCTION reset_circuits(of_provider text) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM FROM circuits WHERE provider = of_provider ORDER BY model, key_id FOR UPDATE;
    UPDATE circuits
    SET changed_at = clock_timestamp(), probe_at = NULL, cooldown = NULL, recent = '{}',
        paused_at = NULL, paused_until = NULL, error = NULL
    WHERE provider = of_provider;
    PERFORM pg_notify('orchestrator_fleet', '');
END $$;
