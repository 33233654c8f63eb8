-- What a job may cost at each member, and the ledger of what attempts did cost.

-- The largest of these parameters. Some providers take a number as text.
CREATE FUNCTION largest(params jsonb, names jsonb) RETURNS numeric LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    IF names = '[]' THEN
        RETURN NULL;
    END IF;
    RETURN (SELECT max(ceil((params ->> name)::numeric)) FROM jsonb_array_elements_text(names) name
            WHERE params ->> name ~ '^\s*\d{1,255}(\.\d{1,255})?\s*$');
END $$;

-- The most that a request may cost at a member is `fixed`, plus `per_byte` for its prompt, since
-- no token is shorter than a byte. `fixed` is NULL where the member's price sets no bound.
CREATE FUNCTION price_terms(
    member jsonb, template text, params jsonb, inputs integer,
    OUT for_outputs numeric, OUT fixed numeric, OUT per_byte numeric
) LANGUAGE plpgsql IMMUTABLE AS $$
DECLARE
    tokens jsonb := nullif(member -> 'cost_per_million_tokens', 'null');
    wanted integer := coalesce((params ->> 'n')::integer, 1);
    calls integer := ceil(wanted / coalesce((member ->> 'outputs_per_call')::numeric, wanted));
    outputs numeric := greatest(wanted, calls * greatest(
        (member ->> 'fixed_outputs')::integer, largest(params, member -> 'count_params')));
    most_tokens numeric := coalesce(
        member ->> 'fixed_tokens', params ->> 'max_tokens', member ->> 'max_tokens');
    per_input_token numeric := calls * (tokens ->> 'input')::numeric * 0.000001;
    per_output_token numeric := outputs * (tokens ->> 'output')::numeric * 0.000001;
    -- A chat's markers and hidden instructions are billed too.
    framing constant integer := 100;
BEGIN
    for_outputs := outputs * (member ->> 'cost')::numeric;
    fixed := for_outputs;
    per_byte := 0;
    IF tokens IS NOT NULL THEN
        per_byte := per_input_token * (cardinality(string_to_array(template, '{prompt}')) - 1);
        fixed := coalesce(for_outputs, 0)
            + per_input_token * (
                framing + octet_length(template || params::text || (member ->> 'extra_body'))
                + inputs * (tokens ->> 'tokens_per_image')::integer)
            + CASE WHEN per_output_token = 0 THEN 0 ELSE
                per_output_token * greatest(most_tokens, largest(params, member -> 'token_params')) END;
    END IF;
END $$;

-- The terms of each member. `least` and `least_per_byte` are a floor, for estimates.
CREATE TYPE tariff AS (
    fixed numeric[], per_byte numeric[], by_size boolean, least_fixed numeric, least_per_byte numeric
);

CREATE FUNCTION tariff_for(spec jsonb, marks text, params jsonb, inputs integer) RETURNS tariff
LANGUAGE plpgsql IMMUTABLE AS $$
DECLARE
    terms record;
    result tariff;
BEGIN
    FOR i IN 1 .. length(marks) LOOP
        terms := price_terms(spec -> 'members' -> (i - 1), spec ->> 'template', params, inputs);
        result.fixed[i] := terms.fixed;
        result.per_byte[i] := terms.per_byte;
        CONTINUE WHEN substr(marks, i, 1) = '-';
        result.least_fixed := least(result.least_fixed, coalesce(terms.for_outputs, 0));
        -- Prose has about four bytes to a token.
        result.least_per_byte := least(result.least_per_byte, terms.per_byte * 0.2);
    END LOOP;
    result.by_size := 0 < ANY (result.per_byte);
    RETURN result;
END $$;

CREATE FUNCTION quotes_for(t tariff, prompt_bytes integer) RETURNS numeric[]
LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    FOR i IN 1 .. cardinality(t.fixed) LOOP
        t.fixed[i] := trim_scale(t.fixed[i] + t.per_byte[i] * prompt_bytes);
    END LOOP;
    RETURN t.fixed;
END $$;

-- The first member that a budget covers, and whose cost has no bound.
CREATE FUNCTION price_problem(config jsonb, for_owners boolean) RETURNS text LANGUAGE plpgsql AS $$
BEGIN
    RETURN (
        SELECT format('routes.%s, member %s (%s/%s): %s has a daily_budget, so it needs %s',
            route.key, place, member ->> 'provider', member ->> 'model',
            CASE WHEN for_owners THEN 'an owner' ELSE 'its provider' END,
            CASE WHEN member -> 'cost_per_million_tokens' = 'null'
                 THEN 'a cost (0 if it is free) or a cost_per_million_tokens'
                 ELSE 'max_tokens, to bound what a call may cost' END)
        FROM jsonb_each(config -> 'routes') route,
             jsonb_array_elements(route.value -> 'members') WITH ORDINALITY m (member, place)
        WHERE (for_owners OR config -> 'providers' -> (member ->> 'provider') -> 'daily_budget' <> 'null')
          AND (price_terms(member, '{prompt}', '{}', 0)).fixed IS NULL
        LIMIT 1);
END $$;

-- Enters ended attempts in the ledger, under their owner and in their provider's total. It is the
-- last lock that a transaction takes, and in one order, so that none can deadlock on it.
CREATE FUNCTION enter_in_ledger(ended leases[]) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO ledger AS total
    SELECT account.owner, utc_day(l.started_at), l.provider, count(*), sum(c.outputs),
           coalesce(sum(c.input_tokens), 0), coalesce(sum(c.output_tokens), 0),
           coalesce(sum(c.cost) FILTER (WHERE c.cost_status = 'known'), 0),
           coalesce(sum(c.cost) FILTER (WHERE c.cost_status = 'estimated'), 0),
           coalesce(sum(c.cost) FILTER (WHERE c.cost_status = 'possibly_billed'), 0),
           count(*) FILTER (WHERE c.cost_status = 'unpriced')
    FROM unnest(ended) l,
         LATERAL (SELECT * FROM calls WHERE generation_id = l.id AND number = l.attempts LIMIT 1) c,
         unnest(ARRAY[l.owner, '']) account (owner)
    WHERE c.billed <> 'no'
    GROUP BY 1, 2, 3 ORDER BY 1, 2, 3
    ON CONFLICT (owner, day, provider) DO UPDATE
    SET attempts = total.attempts + excluded.attempts, outputs = total.outputs + excluded.outputs,
        input_tokens = total.input_tokens + excluded.input_tokens,
        output_tokens = total.output_tokens + excluded.output_tokens,
        known = total.known + excluded.known, estimated = total.estimated + excluded.estimated,
        possibly_billed = total.possibly_billed + excluded.possibly_billed,
        unpriced = total.unpriced + excluded.unpriced;
    IF any_owner_limit() THEN
        PERFORM look_again(ARRAY(SELECT owner FROM unnest(ended)));
    END IF;
END $$;
