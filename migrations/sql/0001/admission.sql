-- Back-pressure at enqueue. It takes no lock, so enqueues that overlap do not count each other.
-- Spending is exact at the claim.

-- Refuses the requests that would take a route or an owner past its max_queued.
CREATE FUNCTION queue_refusals(batch request[]) RETURNS json[] LANGUAGE plpgsql AS $$
DECLARE
    part record;
    queued bigint;
    problems json[];
BEGIN
    FOR part IN
        SELECT 'route' AS kind, route AS name, max(max_queued) AS most,
               array_agg(ordinality::integer ORDER BY ordinality) AS places
        FROM unnest(batch) WITH ORDINALITY WHERE max_queued IS NOT NULL AND is_new GROUP BY route
        UNION ALL
        SELECT 'owner', owner, (limits_of(owner)).max_queued::integer,
               array_agg(ordinality::integer ORDER BY ordinality)
        FROM unnest(batch) WITH ORDINALITY WHERE is_new GROUP BY owner
    LOOP
        CONTINUE WHEN part.most IS NULL;
        IF part.kind = 'route' THEN
            PERFORM fold_depths();
            queued := queued_on(part.name);
        ELSE
            queued := (SELECT count(*) FROM (
                SELECT FROM queue WHERE owner = part.name COLLATE "C" LIMIT part.most) counted);
        END IF;
        CONTINUE WHEN queued + cardinality(part.places) <= part.most;
        problems := problems || ARRAY(
            SELECT refusal(place, 'queue_full', format(
                'the queue of the %s %L %s: its max_queued is %s', part.kind, part.name,
                CASE WHEN queued < part.most THEN format('has room for only %s', part.most - queued)
                     ELSE 'is full' END, part.most))
            FROM unnest(part.places[greatest(part.most - queued, 0) + 1:]) place LIMIT 100);
        EXIT WHEN cardinality(problems) >= 100;
    END LOOP;
    RETURN problems;
END $$;

-- Refuses the requests that no member could take on their day. Queued jobs have spent nothing.
CREATE FUNCTION budget_refusals(batch request[]) RETURNS json[] LANGUAGE plpgsql AS $$
DECLARE
    moment timestamptz := clock_timestamp();
    r record;
    line text[];
    budgets_left numeric[];
    as_lane text;
    limited text[];
    problems json[];
BEGIN
    FOR r IN
        SELECT owner, lane, quotes, ordinality::integer AS place,
               (utc_day(start_of(start_at, start_in, moment)) > utc_day(moment)) IS TRUE AS is_later
        FROM unnest(batch) WITH ORDINALITY
        WHERE is_new ORDER BY owner COLLATE "C", lane COLLATE "C", is_later, ordinality
    LOOP
        IF line IS DISTINCT FROM ARRAY[r.owner, r.lane, r.is_later::text] THEN
            line := ARRAY[r.owner, r.lane, r.is_later::text];
            budgets_left := spendable(r.owner, r.lane, r.is_later);
        END IF;
        as_lane := affordable(r.lane, r.quotes, budgets_left);
        IF as_lane <> r.lane AND r.owner IS DISTINCT FROM limited[cardinality(limited)] THEN
            limited := limited || r.owner;
        END IF;
        CONTINUE WHEN has_member(as_lane);
        problems := problems || refusal(r.place, 'over_budget',
            'the job is over budget: ' || why_unaffordable(r.owner, r.lane, r.quotes));
        EXIT WHEN cardinality(problems) >= 100;
    END LOOP;
    IF problems IS NULL AND limited IS NOT NULL THEN
        PERFORM look_again(limited);  -- So that the next claim diverts their lines.
    END IF;
    RETURN problems;
END $$;

-- A key that is used twice in one batch makes one job.
CREATE FUNCTION mark_new(INOUT batch request[]) LANGUAGE plpgsql AS $$
DECLARE
    place integer;
BEGIN
    FOR place IN
        SELECT unnest((array_agg(ordinality ORDER BY ordinality))[2:]) FROM unnest(batch) WITH ORDINALITY
        WHERE key IS NOT NULL AND is_new GROUP BY owner, key HAVING count(*) > 1
    LOOP
        batch[place].is_new := false;
    END LOOP;
END $$;

CREATE FUNCTION limit_refusals(batch request[], any_route_limit boolean) RETURNS json[]
LANGUAGE plpgsql AS $$
DECLARE
    problems json[];
BEGIN
    IF any_route_limit OR any_owner_limit() THEN
        problems := queue_refusals(CASE WHEN cardinality(batch) > 1 THEN mark_new(batch) ELSE batch END);
    END IF;
    IF problems IS NULL AND any_budget() THEN
        problems := budget_refusals(batch);
    END IF;
    RETURN problems;
END $$;

-- What the jobs would cost, with one attempt each.
CREATE FUNCTION estimate(requests json) RETURNS json LANGUAGE plpgsql AS $$
DECLARE
    checked record := check_requests(requests);
BEGIN
    IF checked.problems[1] ->> 'code' NOT IN ('queue_full', 'over_budget') THEN
        RETURN json_build_object('problems', checked.problems);
    END IF;
    RETURN (
        SELECT json_build_object(
            'jobs', count(*), 'repeats', cardinality(checked.batch) - count(*),
            'least', coalesce(sum(least_cost), 0)::text, 'most', coalesce(sum(most), 0)::text,
            'unpriced', count(*) FILTER (WHERE unpriced), 'refusal', checked.problems[1] ->> 'message')
        FROM unnest(mark_new(checked.batch)) r, LATERAL (
            SELECT max(quote) AS most, bool_or(quote IS NULL) AS unpriced
            FROM unnest(r.quotes, string_to_array(split_part(r.lane, ':', 2), NULL)) m (quote, mark)
            WHERE mark = 'n') members
        WHERE is_new);
END $$;
