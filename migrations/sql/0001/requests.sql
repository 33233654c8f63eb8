-- The rules of a request. They are here and nowhere else, so plain SQL gets the library's.

CREATE TYPE request AS (
    id uuid, route text, owner text, key text, priority text, prompt text,
    params jsonb, inputs jsonb, mask jsonb, metadata jsonb, start_at timestamptz, start_in float8,
    traceparent text,
    -- Filled in by enqueue_many().
    snapshot_id integer, lane text, deadline interval, expiry interval, max_queued integer,
    quotes numeric[], least_cost numeric, fingerprint bytea, existing boolean, is_new boolean
);

CREATE FUNCTION priority_rank(priority text) RETURNS integer LANGUAGE sql IMMUTABLE
RETURN array_position('{high,normal,low}'::text[], priority);

CREATE FUNCTION json_problem(name text, value jsonb) RETURNS text LANGUAGE plpgsql AS $$
DECLARE
    max_bytes integer := CASE name WHEN 'params' THEN 1000000 ELSE 65536 END;
BEGIN
    RETURN CASE
        WHEN jsonb_typeof(value) <> 'object' THEN name || ' must be a JSON object'
        -- PostgreSQL stores both of these, but JSON parsers then refuse to read the job.
        WHEN value @? 'strict $.**{33}' THEN name || ' is nested deeper than 32 levels'
        WHEN value @? 'strict $.** ? (@.type() == "number" && @.abs() > 1e308)' THEN
            name || ' holds a number that is too large'
        -- Last, since such a number is written out with all of its digits.
        WHEN octet_length(value::text) > max_bytes THEN
            format('%s is larger than %s bytes', name, max_bytes)
    END;
END $$;

CREATE FUNCTION request_problem(r request) RETURNS text LANGUAGE plpgsql AS $$
BEGIN
    RETURN CASE
        WHEN length(r.prompt) > 1000000 THEN 'the prompt is longer than 1,000,000 characters'
        WHEN r.prompt IS NULL OR r.prompt !~ '\S' THEN 'the prompt is empty'
        WHEN coalesce(length(r.owner), 0) NOT BETWEEN 1 AND 256 THEN
            'owner must have 1 to 256 characters'
        WHEN length(r.key) NOT BETWEEN 1 AND 256 THEN 'key must have 1 to 256 characters'
        WHEN priority_rank(r.priority) IS NULL THEN
            format('priority must be high, normal or low, not %L', left(r.priority, 40))
        WHEN r.start_at > clock_timestamp() + interval '366 days' OR r.start_in > 366 * 86400 THEN
            'start_at is more than a year away'
        WHEN r.mask IS NOT NULL AND r.inputs = '[]' THEN 'a mask needs an input image'
        ELSE coalesce(
            CASE WHEN r.params <> '{}' THEN json_problem('params', r.params) END,
            CASE WHEN r.metadata <> '{}' THEN json_problem('metadata', r.metadata) END)
    END;
END $$;

CREATE FUNCTION history_problem(history jsonb, inputs integer) RETURNS text LANGUAGE plpgsql AS $$
DECLARE
    message jsonb;
BEGIN
    IF jsonb_typeof(history) <> 'array' OR history = '[]' THEN
        RETURN 'history must be a list of messages';
    END IF;
    FOR i IN 0 .. jsonb_array_length(history) - 1 LOOP
        message := history -> i;
        IF (message ->> 'role' IN ('user', 'assistant')) IS NOT TRUE
            OR jsonb_typeof(message -> 'content') IS DISTINCT FROM 'string'
        THEN
            RETURN format('history[%s] must have the role user or assistant, and text as content', i);
        ELSIF message - '{role,content,inputs}'::text[] <> '{}' THEN
            RETURN format('history[%s] may have only a role, content and inputs', i);
        ELSIF (message -> 'inputs')::text !~ (CASE message ->> 'role' WHEN 'user' THEN '^\d\d?$' ELSE '^0$' END) THEN
            RETURN format('history[%s]: inputs must count the images that a user sent with it', i);
        ELSIF message ->> 'content' !~ '\S' AND coalesce(message ->> 'inputs', '0') = '0' THEN
            RETURN format('history[%s] is empty', i);
        END IF;
        inputs := inputs - coalesce((message -> 'inputs')::integer, 0);
    END LOOP;
    RETURN CASE WHEN inputs < 0 THEN 'history counts more inputs than the job has' END;
END $$;

CREATE FUNCTION param_problem(name text, value jsonb, spec jsonb, inputs integer) RETURNS text
LANGUAGE plpgsql AS $$
DECLARE
    number numeric := CASE WHEN jsonb_typeof(value) = 'number' THEN value::numeric END;
    whole numeric := CASE WHEN scale(number) = 0 THEN number END;
    valid boolean;
    expected text;
BEGIN
    CASE name
    WHEN 'size' THEN
        valid := value #>> '{}' ~ '^[1-9][0-9]{0,4}x[1-9][0-9]{0,4}$';
        expected := 'WIDTHxHEIGHT, such as 1024x1024';
    WHEN 'n' THEN
        valid := whole BETWEEN 1 AND (spec -> 'max_n')::integer;
        expected := format('a whole number from 1 to %s (the route''s max_n)', spec -> 'max_n');
    WHEN 'seed' THEN
        valid := whole BETWEEN 0 AND 9223372036854775807;
        expected := 'a whole number from 0 to 2^63 - 1';
    WHEN 'max_tokens' THEN
        valid := whole BETWEEN 1 AND 10000000;
        expected := 'a whole number from 1 to 10,000,000';
    WHEN 'temperature' THEN
        valid := number BETWEEN 0 AND 2;
        expected := 'a number from 0 to 2';
    WHEN 'negative_prompt', 'system' THEN
        valid := jsonb_typeof(value) = 'string';
        expected := 'text';
    WHEN 'history' THEN
        RETURN history_problem(value, inputs);
    ELSE
        RETURN CASE WHEN NOT spec -> 'allow_params' ? name THEN
            format('route %L does not allow the parameter %L (its allow_params: %s)',
                   spec ->> 'route', left(name, 80), spec -> 'allow_params') END;
    END CASE;
    RETURN CASE WHEN valid IS NOT TRUE THEN
        format('%s must be %s, not %s', name, expected, left(value::text, 40)) END;
END $$;

-- Why a member cannot honour a request, or NULL where it can.
CREATE FUNCTION member_problem(member jsonb, needs text[], inputs integer) RETURNS text
LANGUAGE plpgsql AS $$
BEGIN
    IF NOT member -> 'features' ?& needs THEN
        RETURN 'takes no ' || (SELECT string_agg(need, ' or ') FROM unnest(needs) need
                               WHERE NOT member -> 'features' ? need);
    ELSIF NOT to_jsonb(needs) @> (member -> 'requires') THEN
        RETURN 'needs ' || (SELECT string_agg(need, ' and ')
                            FROM jsonb_array_elements_text(member -> 'requires') need
                            WHERE need <> ALL (needs));
    ELSIF inputs < (member -> 'min_inputs')::integer THEN
        RETURN format('needs %s inputs', member -> 'min_inputs');
    ELSIF inputs > (member -> 'max_inputs')::integer THEN
        RETURN format('takes no more inputs than %s', member -> 'max_inputs');
    ELSIF inputs > 0 AND member -> 'lacks_with_inputs' ?| needs THEN
        RETURN format('takes no %s with an input', (
            SELECT string_agg(need, ' or ') FROM unnest(needs) need
            WHERE member -> 'lacks_with_inputs' ? need));
    END IF;
    RETURN NULL;
END $$;

-- Finds the request's snapshot, and its first lane: the members that can honour it.
CREATE FUNCTION plan_request(
    r request, OUT route text, OUT snapshot_id integer, OUT lane text,
    OUT deadline interval, OUT expiry interval, OUT max_queued integer, OUT tariff tariff,
    OUT problem text
) LANGUAGE plpgsql AS $$
DECLARE
    spec jsonb;
    needs text[] := '{}';
    inputs integer := jsonb_array_length(r.inputs);
    marks text := '';
BEGIN
    SELECT ro.name, s.id, s.spec INTO route, snapshot_id, spec
    FROM routes ro JOIN snapshots s ON s.id = ro.snapshot_id
    WHERE ro.name = coalesce(r.route, (SELECT min(name) FROM routes HAVING count(*) = 1));
    IF NOT FOUND THEN
        SELECT coalesce(
            CASE WHEN r.route IS NULL THEN 'name a route'
                 ELSE format('unknown route %L', left(r.route, 100)) END
                || '; choose from: ' || string_agg(name, ', ' ORDER BY name),
            'there are no routes yet; load a routes file with `orchestrator apply FILE`')
        INTO problem FROM routes;
        RETURN;
    END IF;

    IF r.params <> '{}' THEN
        SELECT min(param_problem(key, value, spec, inputs)),
               array_agg(key) FILTER (WHERE key <> 'n' OR value <> '1')
        INTO problem, needs FROM jsonb_each(r.params);
    END IF;
    needs := coalesce(needs, '{}')
        || CASE WHEN inputs > 0 THEN ARRAY['inputs'] END
        || CASE WHEN r.mask IS NOT NULL THEN ARRAY['mask'] END;
    FOR i IN 0 .. jsonb_array_length(spec -> 'members') - 1 LOOP
        marks := marks || CASE WHEN member_problem(spec -> 'members' -> i, needs, inputs) IS NULL
                               THEN 'n' ELSE '-' END;
    END LOOP;
    IF problem IS NULL AND strpos(marks, 'n') = 0 THEN
        SELECT format('no member of route %L can honour this request: %s', route, string_agg(
            format('%s/%s %s', member ->> 'provider', member ->> 'model',
                   member_problem(member, needs, inputs)), '; '))
        INTO problem FROM jsonb_array_elements(spec -> 'members') member;
    END IF;

    lane := snapshot_id || ':' || marks;
    deadline := make_interval(secs => (spec ->> 'deadline')::float8);
    expiry := least(deadline, make_interval(secs => (spec ->> 'queue_timeout')::float8));
    max_queued := spec ->> 'max_queued';
    tariff := CASE WHEN problem IS NULL THEN tariff_for(spec, marks, r.params, inputs) END;
END $$;
