-- Enqueue. A refusal is returned, not raised: raising would abort the caller's transaction.

-- UUIDv7, with the microseconds after the milliseconds, so that a batch keeps its order.
CREATE FUNCTION new_id() RETURNS uuid LANGUAGE plpgsql AS $$
DECLARE
    micros bigint := extract(epoch FROM clock_timestamp()) * 1000000;
BEGIN
    RETURN lpad(to_hex(micros / 1000), 12, '0') || to_hex(x'7000'::integer + micros % 1000 * 4)
        || right(gen_random_uuid()::text, 17);
END $$;

CREATE FUNCTION first_id_at(moment timestamptz) RETURNS uuid LANGUAGE sql STABLE
RETURN rpad(lpad(to_hex(greatest(floor(extract(epoch FROM moment) * 1000), 0)::bigint), 12, '0'),
            32, '0')::uuid;

-- Covers what is bought. Priority, start and metadata may differ between repeats of a request.
CREATE FUNCTION fingerprint(r request) RETURNS bytea LANGUAGE sql STABLE
RETURN sha256(jsonb_send(jsonb_build_array(
    r.route, r.prompt, CASE WHEN r.params -> 'n' = '1' THEN r.params - 'n' ELSE r.params END,
    jsonb_path_query_array(r.inputs, '$[*].sha256'), r.mask -> 'sha256')));

-- Points the request at the job that already has its key, if there is one.
CREATE FUNCTION match_key(INOUT r request, OUT conflict text) LANGUAGE plpgsql AS $$
DECLARE
    original record;
BEGIN
    SELECT g.id, g.route, g.fingerprint INTO original
    FROM generations g WHERE g.owner = r.owner AND g.key = r.key;
    IF FOUND AND original.id <> r.id THEN
        r.route := coalesce(r.route, original.route);
        r.id := original.id;
        r.existing := true;
        IF original.fingerprint <> fingerprint(r) THEN
            conflict := format('the key %L is already used for a different request', r.key);
        END IF;
    END IF;
END $$;

CREATE FUNCTION refusal(place integer, code text, message text) RETURNS json LANGUAGE sql STABLE
RETURN json_build_object('index', place - 1, 'code', code, 'message', message);

CREATE FUNCTION check_requests(requests json, OUT batch request[], OUT problems json[])
LANGUAGE plpgsql AS $$
DECLARE
    r request;
    matched record;
    plan record;
    shape jsonb;
    planned_shape jsonb;
    problem text;
    place integer := 0;
    is_uploaded boolean;
    any_route_limit boolean := false;
BEGIN
    batch := '{}';
    FOR r IN SELECT * FROM json_populate_recordset(NULL::request, requests) LOOP
        EXIT WHEN cardinality(problems) >= 100;
        place := place + 1;
        is_uploaded := r.id IS NOT NULL AND r.inputs IS NOT NULL;
        r.id := coalesce(r.id, new_id());
        r.existing := false;
        r.priority := coalesce(r.priority, 'normal');
        r.params := coalesce(r.params, '{}');
        r.inputs := coalesce(r.inputs, '[]');
        r.metadata := coalesce(r.metadata, '{}');
        problem := request_problem(r);
        IF problem IS NULL AND is_uploaded AND NOT keep_upload(r.id, r.owner) THEN
            problem := 'its inputs are gone: their owner was erased, or the upload took a day';
        END IF;
        -- Keys come before routes: a repeat gets its job even if the route has changed since.
        IF problem IS NULL AND r.key IS NOT NULL THEN
            matched := match_key(r);
            r := matched.r;
            IF matched.conflict IS NOT NULL THEN
                problems := problems || refusal(place, 'key_conflict', matched.conflict);
            END IF;
        END IF;
        IF problem IS NULL AND NOT r.existing THEN
            -- Neighbours in a batch mostly differ only in their prompts, and can share a plan.
            shape := jsonb_build_array(
                r.route, r.params::text, jsonb_array_length(r.inputs), r.mask IS NULL);
            IF shape IS DISTINCT FROM planned_shape THEN
                plan := plan_request(r);
                planned_shape := shape;
            END IF;
            problem := plan.problem;
            r.route := plan.route;
            r.snapshot_id := plan.snapshot_id;
            r.lane := plan.lane;
            r.deadline := plan.deadline;
            r.expiry := plan.expiry;
            r.max_queued := plan.max_queued;
            any_route_limit := any_route_limit OR r.max_queued IS NOT NULL;
            r.quotes := CASE WHEN (plan.tariff).by_size
                THEN quotes_for(plan.tariff, octet_length(r.prompt)) ELSE (plan.tariff).fixed END;
            r.least_cost := (plan.tariff).least_fixed
                + (plan.tariff).least_per_byte * octet_length(r.prompt);
            r.fingerprint := CASE WHEN r.key IS NOT NULL THEN fingerprint(r) END;
        END IF;
        IF problem IS NOT NULL THEN
            problems := problems || refusal(place, 'invalid_request', problem);
        END IF;
        r.is_new := NOT r.existing;
        batch[place] := r;
    END LOOP;
    problems := coalesce(problems, limit_refusals(batch, any_route_limit));
END $$;

-- NULL where it may start at once. A start in the past would jump the owner's line.
CREATE FUNCTION start_of(start_at timestamptz, start_in float8, moment timestamptz)
RETURNS timestamptz LANGUAGE sql STABLE
RETURN nullif(greatest(start_at, moment + make_interval(secs => start_in), moment), moment);

CREATE FUNCTION insert_requests(INOUT batch request[], moment timestamptz, OUT problems json[])
LANGUAGE plpgsql AS $$
DECLARE
    inserted uuid[];
    matched record;
BEGIN
    -- In key order, so that two batches with the same keys cannot deadlock.
    WITH added AS (
        INSERT INTO generations (id, snapshot_id, route, owner, key, fingerprint, priority, prompt,
                                 params, inputs, mask, metadata, created_at, start_at, traceparent)
        SELECT id, snapshot_id, route, owner, key, fingerprint, priority, prompt,
               params, inputs, mask, metadata, moment, start_of(start_at, start_in, moment), traceparent
        FROM unnest(batch) WHERE NOT existing ORDER BY key COLLATE "C", owner COLLATE "C", id
        ON CONFLICT (owner, key) WHERE key IS NOT NULL DO NOTHING
        RETURNING id)
    SELECT array_agg(id) INTO inserted FROM added;

    -- A key may be used twice in the batch, or by a transaction that has committed meanwhile.
    IF coalesce(cardinality(inserted), 0) < cardinality(batch) THEN
        FOR place IN 1 .. cardinality(batch) LOOP
            CONTINUE WHEN batch[place].existing OR batch[place].key IS NULL;
            matched := match_key(batch[place]);
            batch[place] := matched.r;
            IF matched.conflict IS NOT NULL AND coalesce(cardinality(problems), 0) < 100 THEN
                problems := problems || refusal(place, 'key_conflict', matched.conflict);
            END IF;
        END LOOP;
    END IF;

    IF problems IS NOT NULL THEN
        DELETE FROM generations WHERE id = ANY (inserted);
    ELSIF inserted IS NOT NULL THEN
        INSERT INTO queue (id, lane, priority, owner, ready_at, attempts, spent, deadline, quotes,
                           expires_at)
        SELECT id, lane, priority_rank(priority), owner, start, 0, 0, start + deadline, quotes,
               start + expiry
        FROM unnest(batch), coalesce(start_of(start_at, start_in, moment), moment) start
        WHERE NOT existing;
        PERFORM pg_notify('orchestrator_work', '');
    END IF;
END $$;

-- Enqueues every request, or none. A dry run only checks them and hands out ids.
CREATE FUNCTION enqueue_many(requests json, dry_run boolean) RETURNS json LANGUAGE plpgsql AS $$
DECLARE
    moment timestamptz := clock_timestamp();
    result record := check_requests(requests);
BEGIN
    IF result.problems IS NULL AND NOT dry_run THEN
        result := insert_requests(result.batch, moment);
    END IF;
    IF result.problems IS NOT NULL THEN
        RETURN json_build_object('problems', result.problems);
    END IF;
    RETURN json_build_object('created_at', moment, 'jobs', ARRAY(
        SELECT json_build_array(id, route, CASE WHEN existing THEN describe(id) END,
                                start_of(start_at, start_in, moment))
        FROM unnest(result.batch)));
END $$;

CREATE FUNCTION enqueue(
    route text, prompt text, owner text DEFAULT 'default', key text DEFAULT NULL,
    priority text DEFAULT 'normal', params jsonb DEFAULT '{}', metadata jsonb DEFAULT '{}',
    start_at timestamptz DEFAULT NULL
) RETURNS uuid LANGUAGE plpgsql AS $$
DECLARE
    -- What is far too large is cut, or refused, before it is copied many times over as JSON.
    enough constant integer := 1000001;
    message text := coalesce(
        CASE WHEN params NOT IN ('{}', 'null') THEN json_problem('params', params) END,
        CASE WHEN metadata NOT IN ('{}', 'null') THEN json_problem('metadata', metadata) END);
    result json;
    problem json;
BEGIN
    IF message IS NOT NULL THEN
        RAISE invalid_parameter_value USING MESSAGE = message;
    END IF;
    result := enqueue_many(json_build_array(json_build_object(
        'route', left(route, enough), 'prompt', left(prompt, enough), 'owner', left(owner, enough),
        'key', left(key, enough), 'priority', left(priority, enough),
        'params', params, 'metadata', metadata, 'start_at', start_at)), false);
    problem := result -> 'problems' -> 0;
    IF problem IS NOT NULL THEN
        RAISE EXCEPTION USING MESSAGE = problem ->> 'message', ERRCODE = CASE problem ->> 'code'
            WHEN 'key_conflict' THEN 'unique_violation'
            WHEN 'queue_full' THEN 'configuration_limit_exceeded'
            WHEN 'over_budget' THEN 'insufficient_resources'
            ELSE 'invalid_parameter_value' END;
    END IF;
    RETURN result -> 'jobs' -> 0 ->> 0;
END $$;
