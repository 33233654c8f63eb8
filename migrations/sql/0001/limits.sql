-- What an owner may use, and what is left of a daily budget.
--
-- A running attempt's reservation is on its lease, and what it did cost is in the ledger once that
-- row is gone. So no crash can leak a reservation, and one statement sees each amount exactly once.

CREATE FUNCTION utc_day(moment timestamptz) RETURNS date LANGUAGE sql IMMUTABLE
RETURN (moment AT TIME ZONE 'UTC')::date;

-- NULL is no limit. Each is taken from the first row that has it: the owner's own before the
-- default's, and set_limits() before the routes file.
CREATE FUNCTION limits_of(
    of_owner text, OUT max_running numeric, OUT max_queued numeric, OUT daily_budget numeric
) LANGUAGE plpgsql STABLE AS $$
DECLARE
    name text;
    entry owner_limits;
BEGIN
    FOREACH name IN ARRAY ARRAY[of_owner, 'default'] LOOP
        FOR entry IN SELECT * FROM owner_limits WHERE owner = name ORDER BY from_file LOOP
            max_running := coalesce(max_running, entry.max_running);
            max_queued := coalesce(max_queued, entry.max_queued);
            daily_budget := coalesce(daily_budget, entry.daily_budget);
        END LOOP;
    END LOOP;
    max_running := nullif(max_running, 'Infinity');
    max_queued := nullif(max_queued, 'Infinity');
    daily_budget := nullif(daily_budget, 'Infinity');
END $$;

CREATE FUNCTION any_owner_limit() RETURNS boolean LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (SELECT true FROM owner_limits ORDER BY owner LIMIT 1) IS TRUE;
END $$;

CREATE FUNCTION any_budget() RETURNS boolean LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN EXISTS (SELECT FROM owner_limits WHERE daily_budget < 'Infinity')
        OR EXISTS (SELECT FROM providers WHERE config ->> 'daily_budget' IS NOT NULL);
END $$;

-- How many more of its jobs may run now, or NULL where there is no limit.
CREATE FUNCTION owner_room(of_owner text) RETURNS integer LANGUAGE plpgsql AS $$
DECLARE
    most integer := (limits_of(of_owner)).max_running;
BEGIN
    IF most IS NULL THEN
        RETURN NULL;
    END IF;
    RETURN most - (SELECT count(*) FROM leases WHERE owner = of_owner);
END $$;

CREATE TYPE purse AS (budget numeric, spent numeric, reserved numeric);

CREATE FUNCTION owner_purse(of_owner text) RETURNS purse LANGUAGE plpgsql AS $$
DECLARE
    today date := utc_day(clock_timestamp());
    result purse;
BEGIN
    result.budget := (limits_of(of_owner)).daily_budget;
    SELECT (SELECT coalesce(sum(known + estimated + possibly_billed), 0) FROM ledger
            WHERE owner = of_owner AND day = today),
           (SELECT coalesce(sum(reserved), 0) FROM leases
            WHERE owner = of_owner AND utc_day(started_at) = today)
    INTO result.spent, result.reserved;
    RETURN result;
END $$;

-- Reservations are counted only if asked for, since a provider may have thousands.
CREATE FUNCTION provider_purse(of_provider text, with_reserved boolean) RETURNS purse
LANGUAGE plpgsql AS $$
DECLARE
    today date := utc_day(clock_timestamp());
    result purse;
BEGIN
    result.budget := (SELECT config ->> 'daily_budget' FROM providers WHERE name = of_provider);
    SELECT (SELECT coalesce(sum(known + estimated + possibly_billed), 0) FROM ledger
            WHERE owner = '' AND day = today AND provider = of_provider),
           (SELECT coalesce(sum(reserved), 0) FROM leases
            WHERE with_reserved AND result.budget IS NOT NULL
              AND provider = of_provider AND utc_day(started_at) = today)
    INTO result.spent, result.reserved;
    RETURN result;
END $$;

-- What is free always fits. What has no price fits only where there is no budget.
CREATE FUNCTION fits(quote numeric, budget_left numeric) RETURNS boolean LANGUAGE sql IMMUTABLE
RETURN budget_left IS NULL OR (quote = 0 OR quote <= budget_left) IS TRUE;

-- For each member, the most that this owner could still spend on it today, were every running
-- attempt to turn out free. It only shrinks, until the day ends or a limit is changed.
CREATE FUNCTION spendable(of_owner text, in_lane text, on_a_later_day boolean) RETURNS numeric[]
LANGUAGE plpgsql AS $$
DECLARE
    own purse := owner_purse(of_owner);
BEGIN
    RETURN ARRAY(
        SELECT CASE WHEN on_a_later_day THEN least(own.budget, p.budget)
                    ELSE least(own.budget - own.spent, p.budget - p.spent) END
        FROM jsonb_array_elements(spec_of(in_lane) -> 'members') member,
             provider_purse(member ->> 'provider', false) p);
END $$;

-- The lane with `$` for each member that the job cannot pay for.
CREATE FUNCTION affordable(lane text, quotes numeric[], budgets_left numeric[]) RETURNS text
LANGUAGE plpgsql IMMUTABLE AS $$
DECLARE
    colon integer := strpos(lane, ':');
BEGIN
    FOR i IN 1 .. length(lane) - colon LOOP
        IF substr(lane, colon + i, 1) <> '-' AND NOT fits(quotes[i], budgets_left[i]) THEN
            lane := overlay(lane PLACING '$' FROM colon + i);
        END IF;
    END LOOP;
    RETURN lane;
END $$;

CREATE FUNCTION affordable_lane(job queue) RETURNS text LANGUAGE plpgsql AS $$
BEGIN
    RETURN affordable(job.lane, job.quotes, spendable(job.owner, job.lane, false));
END $$;

CREATE FUNCTION has_member(lane text) RETURNS boolean LANGUAGE sql IMMUTABLE
RETURN translate(split_part(lane, ':', 2), '-$', '') <> '';

CREATE FUNCTION dollars(amount numeric) RETURNS text LANGUAGE sql IMMUTABLE
RETURN '$' || CASE WHEN amount = round(amount, 2) THEN round(amount, 2) ELSE trim_scale(amount) END::text;

-- Says in words why a job can pay for none of its members today. The owner may read it, so it
-- gives no figure of a provider's budget.
CREATE FUNCTION why_unaffordable(of_owner text, in_lane text, quotes numeric[]) RETURNS text
LANGUAGE plpgsql AS $$
DECLARE
    own purse := owner_purse(of_owner);
    cheapest record;
    short purse := own;
    whose text := 'its owner''s daily_budget';
    of_amount text := ' of ' || dollars(own.budget);
BEGIN
    SELECT quotes[place] AS quote, member ->> 'provider' AS provider INTO cheapest
    FROM jsonb_array_elements(spec_of(in_lane) -> 'members') WITH ORDINALITY m (member, place)
    WHERE substr(split_part(in_lane, ':', 2), place::integer, 1) <> '-'
    ORDER BY quotes[place] LIMIT 1;
    IF fits(cheapest.quote, own.budget - own.spent) THEN
        short := provider_purse(cheapest.provider, false);
        whose := format('the daily_budget of the provider %s', cheapest.provider);
        of_amount := NULL;
    END IF;
    IF cheapest.quote IS NULL THEN
        RETURN format('it was enqueued before its route had prices, so %s cannot allow it; '
                      'cancel and retry it', whose);
    ELSIF cheapest.quote > short.budget THEN
        RETURN format('it may cost %s, which is more than all of %s%s',
                      dollars(cheapest.quote), whose, of_amount);
    END IF;
    RETURN format('it may cost %s, and %s has %s left%s until midnight UTC', dollars(cheapest.quote), whose,
                  CASE WHEN of_amount IS NULL THEN 'less'
                       ELSE dollars(greatest(own.budget - own.spent, 0)) END, of_amount);
END $$;
