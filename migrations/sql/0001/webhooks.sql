-- The outbox. Ending a job only reads `webhooks` and inserts into `deliveries`, so it waits for
-- nothing here. Erasure alone waits for a row of `deliveries`; all else skips those that are locked.

CREATE TYPE delivery_result AS (
    job uuid, token uuid, outcome text, error text, unreachable boolean, wait float8
);

CREATE FUNCTION add_deliveries(ids uuid[]) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    hook webhooks;
BEGIN
    FOR hook IN SELECT * FROM webhooks WHERE ids <> '{}' LOOP
        INSERT INTO deliveries (generation_id, webhook, since, due_at)
        SELECT id, hook.name, now(), now() FROM generations
        WHERE id = ANY (ids)
          AND hook.config -> 'events' ? coalesce(final_status, '')  -- To keep off that column's index.
          AND (hook.config ->> 'routes' IS NULL OR hook.config -> 'routes' ? route);
        IF FOUND THEN
            PERFORM pg_notify('orchestrator_delivery', hook.name);
        END IF;
    END LOOP;
END $$;

CREATE FUNCTION awaits_delivery(job uuid) RETURNS boolean LANGUAGE plpgsql STABLE AS $$
BEGIN
    -- Not in the words of an index, to keep off it.
    RETURN EXISTS (SELECT FROM deliveries WHERE generation_id = job AND (due_at IS NULL) IS FALSE);
END $$;

CREATE FUNCTION out_of_tries_before() RETURNS timestamptz LANGUAGE sql STABLE
RETURN now() - interval '3 days';

CREATE FUNCTION is_served(hook webhooks) RETURNS boolean LANGUAGE sql STABLE
RETURN hook.seen_at > now() - interval '30 s';

CREATE FUNCTION jittered_back_off(doublings integer, first float8, longest float8) RETURNS interval
LANGUAGE sql
RETURN make_interval(secs => least(first * 2 ^ least(doublings, 20), longest) * (1 - random() / 2));

-- Those that failed while the endpoint was down need not sit out their own back-off.
CREATE FUNCTION webhook_mended(hook text) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    UPDATE deliveries SET due_at = greatest(now(), held_until) WHERE ctid = ANY (ARRAY(
        SELECT ctid FROM deliveries WHERE webhook = hook AND due_at > now()
        ORDER BY due_at FOR UPDATE SKIP LOCKED));
END $$;

-- Ends the lease that `r` was made under. Returns the endpoint's state after it.
CREATE FUNCTION record_delivery(hook webhooks, r delivery_result) RETURNS webhooks
LANGUAGE plpgsql AS $$
DECLARE
    d deliveries;
    asked timestamptz := now() + make_interval(secs => r.wait);
    is_last boolean;
BEGIN
    SELECT * INTO d FROM deliveries WHERE generation_id = r.job AND webhook = hook.name
    FOR UPDATE SKIP LOCKED;
    IF NOT FOUND OR (r.outcome <> 'delivered' AND d.token IS DISTINCT FROM r.token) THEN
        RETURN hook;
    ELSIF r.outcome = 'delivered' THEN
        DELETE FROM deliveries WHERE generation_id = r.job AND webhook = hook.name;
        hook.failures := 0;
        hook.probe_at := NULL;
        RETURN hook;
    ELSIF r.outcome = 'handed_back' THEN
        UPDATE deliveries SET token = NULL, held_until = NULL, due_at = now()
        WHERE generation_id = r.job AND webhook = hook.name;
        RETURN hook;
    END IF;

    is_last := d.since < out_of_tries_before();
    UPDATE deliveries
    SET token = NULL, tries = tries + 1, held_until = asked,
        given_up_at = CASE WHEN is_last THEN now() END,
        due_at = CASE WHEN NOT is_last THEN greatest(now() + jittered_back_off(tries, 5, 3600), asked) END
    WHERE generation_id = r.job AND webhook = hook.name;
    hook.error := r.error;
    hook.failed_at := now();
    -- A job that is refused again says nothing new about the endpoint.
    IF d.tries = 0 OR r.unreachable OR hook.probe_at IS NOT NULL THEN
        hook.failures := hook.failures + 1;
    END IF;
    IF hook.failures >= 5 THEN
        hook.probe_at := greatest(now() + jittered_back_off(hook.probes, 1, 30), asked);
    END IF;
    RETURN hook;
END $$;

CREATE FUNCTION record_deliveries(of_webhook text, results json) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    old webhooks;
    hook webhooks;
    r delivery_result;
BEGIN
    SELECT * INTO old FROM webhooks WHERE name = of_webhook FOR UPDATE;
    hook := old;
    FOR r IN SELECT * FROM json_populate_recordset(NULL::delivery_result, results) LOOP
        hook := record_delivery(hook, r);
    END LOOP;
    IF hook IS DISTINCT FROM old THEN
        UPDATE webhooks
        SET failures = hook.failures, probe_at = hook.probe_at, error = hook.error,
            failed_at = hook.failed_at, probes = CASE WHEN hook.probe_at IS NULL THEN 0 ELSE probes END
        WHERE name = of_webhook;
    END IF;
    IF old.probe_at IS NOT NULL AND hook.probe_at IS NULL THEN
        PERFORM webhook_mended(of_webhook);
    END IF;
END $$;

-- The one delivery that finds out whether an endpoint is back. The newest if it is untried, so that
-- a run of refused jobs holds up no other; or else the next in line, due or not.
CREATE FUNCTION choose_probe(hook text) RETURNS tid[] LANGUAGE plpgsql AS $$
DECLARE
    newest record;
BEGIN
    SELECT ctid, tries = 0 AND token IS NULL AS untried INTO newest FROM deliveries
    WHERE webhook = hook AND given_up_at IS NULL ORDER BY since DESC LIMIT 1 FOR UPDATE SKIP LOCKED;
    RETURN CASE WHEN newest.untried THEN ARRAY[newest.ctid] ELSE ARRAY(
        SELECT ctid FROM deliveries
        WHERE webhook = hook AND due_at IS NOT NULL AND (held_until > now()) IS NOT TRUE
        ORDER BY due_at LIMIT 1 FOR UPDATE SKIP LOCKED) END;
END $$;

-- Records a worker's results, and leases it more deliveries if its `entry` is still the one in force.
-- It answers with ids alone, since a large answer to a frozen worker would hold the locks.
CREATE FUNCTION exchange_deliveries(
    of_webhook text, entry jsonb, results json, new_token uuid, most integer
) RETURNS json LANGUAGE plpgsql AS $$
DECLARE
    lease interval := make_interval(secs => (entry ->> 'timeout')::float8 + 10);
    hook webhooks;
    chosen tid[];
    taken uuid[];
BEGIN
    -- Losing this commit in a crash only repeats a delivery.
    PERFORM set_config('synchronous_commit', 'off', true);
    IF json_array_length(results) > 0 THEN
        PERFORM record_deliveries(of_webhook, results);
    END IF;
    UPDATE webhooks SET seen_at = now() WHERE name = of_webhook AND seen_at < now() - interval '10 s';
    SELECT * INTO hook FROM webhooks WHERE name = of_webhook AND config = entry AND most > 0;
    IF FOUND AND hook.probe_at IS NULL THEN
        chosen := ARRAY(SELECT ctid FROM deliveries WHERE webhook = of_webhook AND due_at <= now()
                        ORDER BY due_at LIMIT most FOR UPDATE SKIP LOCKED);
    ELSIF EXISTS (SELECT FROM webhooks WHERE name = hook.name AND probe_at <= now()
                  FOR UPDATE SKIP LOCKED) THEN
        chosen := choose_probe(of_webhook);
        UPDATE webhooks SET probe_at = now() + lease, probes = probes + 1
        WHERE name = of_webhook AND chosen <> '{}';
    END IF;
    WITH leased AS (
        UPDATE deliveries SET token = new_token, held_until = now() + lease, due_at = now() + lease
        WHERE ctid = ANY (chosen) RETURNING generation_id)
    SELECT coalesce(array_agg(generation_id), '{}') INTO taken FROM leased;
    RETURN json_build_object('jobs', taken, 'down', hook.probe_at IS NOT NULL);
END $$;

-- Makes all that is not being sent due now, with its full time again. Says how many that was, or
-- NULL if there is no such webhook.
CREATE FUNCTION retry_deliveries(hook text) RETURNS integer LANGUAGE plpgsql AS $$
DECLARE
    total integer;
BEGIN
    UPDATE webhooks SET failures = 0, probes = 0, probe_at = NULL WHERE name = hook;
    IF NOT FOUND THEN
        RETURN NULL;
    END IF;
    UPDATE deliveries
    SET due_at = now(), tries = 0, token = NULL, held_until = NULL, given_up_at = NULL,
        since = CASE WHEN given_up_at IS NULL THEN since ELSE now() END
    WHERE ctid = ANY (ARRAY(
        SELECT ctid FROM deliveries WHERE webhook = hook AND (token IS NULL OR held_until < now())
        FOR UPDATE SKIP LOCKED));
    GET DIAGNOSTICS total = ROW_COUNT;
    PERFORM pg_notify('orchestrator_webhooks', '');
    RETURN total;
END $$;

CREATE FUNCTION drop_deliveries(hook text) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    DELETE FROM deliveries WHERE ctid = ANY (ARRAY(
        SELECT ctid FROM deliveries WHERE webhook = hook FOR UPDATE SKIP LOCKED));
END $$;

CREATE FUNCTION apply_webhooks(entries jsonb) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    hook text;
BEGIN
    FOR hook IN DELETE FROM webhooks WHERE NOT entries ? name RETURNING name LOOP
        PERFORM drop_deliveries(hook);
    END LOOP;
    -- The change may be the cure.
    FOR hook IN
        INSERT INTO webhooks AS w (name, config) SELECT key, value FROM jsonb_each(entries)
        ON CONFLICT (name) DO UPDATE SET config = excluded.config, failures = 0, probes = 0, probe_at = NULL
        WHERE w.config <> excluded.config
        RETURNING name
    LOOP
        PERFORM webhook_mended(hook);
    END LOOP;
    PERFORM pg_notify('orchestrator_webhooks', '');
END $$;

-- Gives up the old deliveries that no try will reach, and forgets those given up a week ago.
CREATE FUNCTION tidy_deliveries() RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    hook text := '';
    stuck boolean;
BEGIN
    LOOP
        SELECT webhook INTO hook FROM deliveries WHERE webhook > hook AND given_up_at IS NULL
        ORDER BY webhook LIMIT 1;
        EXIT WHEN NOT FOUND;
        SELECT probe_at IS NOT NULL OR NOT is_served(w) INTO stuck FROM webhooks w WHERE name = hook;
        IF NOT FOUND THEN  -- A job ended just as its webhook was removed.
            PERFORM drop_deliveries(hook);
        ELSIF stuck THEN
            UPDATE deliveries SET due_at = NULL, token = NULL, given_up_at = now()
            WHERE ctid = ANY (ARRAY(
                SELECT ctid FROM deliveries
                WHERE webhook = hook AND given_up_at IS NULL AND since < out_of_tries_before()
                ORDER BY since LIMIT 100000 FOR UPDATE SKIP LOCKED));
        END IF;
    END LOOP;
    DELETE FROM deliveries WHERE ctid = ANY (ARRAY(
        SELECT ctid FROM deliveries WHERE given_up_at < now() - interval '7 days'
        ORDER BY given_up_at LIMIT 100000 FOR UPDATE SKIP LOCKED));
END $$;
