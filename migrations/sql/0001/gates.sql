-- Whether a member may be called now: its provider's limits and its breaker. Then the draw.

CREATE TYPE choice AS (
    member integer, provider text, model text, weight float8, key_id text, revision integer,
    reason text
);

-- How many more calls the provider's limits allow now, or NULL where it has none.
CREATE FUNCTION provider_room(p providers) RETURNS integer LANGUAGE plpgsql AS $$
DECLARE
    concurrent integer := p.config ->> 'max_concurrency';
    per_minute integer := p.config ->> 'requests_per_minute';
BEGIN
    IF concurrent IS NOT NULL THEN
        -- A stopped call keeps its slot until it has ended, but a cancel may fail for a whole day.
        concurrent := concurrent - (SELECT count(*) FROM leases WHERE provider = p.name)
            - (SELECT count(*) FROM unwanted
               WHERE provider = p.name AND since > statement_timestamp() - interval '1 min')
            - (SELECT count(*) FROM hangups
               WHERE provider = p.name AND expires_at > statement_timestamp());
    END IF;
    IF per_minute IS NOT NULL THEN
        -- Calls are counted by the second, so the oldest second may be partly inside the minute.
        per_minute := per_minute - (
            SELECT coalesce(sum(calls), 0) FROM call_counts
            WHERE provider = p.name AND second > statement_timestamp() - interval '61 s');
    END IF;
    RETURN least(concurrent, per_minute);
END $$;

-- A claim counts one call. This books another for the same attempt, in the first second that
-- requests_per_minute allows, and returns the wait. Claims see the booking, and stand back.
CREATE FUNCTION book_call(of_provider text) RETURNS float8 LANGUAGE plpgsql AS $$
DECLARE
    moment timestamptz;
BEGIN
    PERFORM pg_advisory_xact_lock(hashtext('orchestrator.claim'));
    SELECT greatest(max(second) + interval '61 s', clock_timestamp()) INTO moment
    FROM (SELECT second, sum(calls) OVER (ORDER BY second DESC) AS since
          FROM call_counts WHERE provider = of_provider) counted
    WHERE since >= (SELECT (config ->> 'requests_per_minute')::integer
                    FROM providers WHERE name = of_provider);
    INSERT INTO call_counts VALUES (of_provider, date_trunc('second', moment), 1)
    ON CONFLICT (provider, second) DO UPDATE SET calls = call_counts.calls + 1;
    RETURN extract(epoch FROM moment - clock_timestamp());
END $$;

CREATE FUNCTION breaker_admits(c choice, as_probe boolean) RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    state record;
BEGIN
    SELECT count(*) AS known, max(probe_at) AS probe_at, max(paused_until) AS paused_until
    INTO state FROM circuits
    WHERE provider = c.provider AND model = c.model AND key_id IN ('*', c.key_id);
    IF state.known < 2 THEN
        PERFORM add_circuits(c.provider, c.model, c.key_id);
        RETURN breaker_admits(c, as_probe);
    ELSIF state.paused_until > clock_timestamp() THEN
        RETURN false;
    ELSIF NOT as_probe THEN
        RETURN state.probe_at IS NULL;
    END IF;
    -- One statement, so that it cannot see a probe's lease gone but not yet its result.
    RETURN coalesce((
        SELECT max(probe_at) <= clock_timestamp() AND NOT EXISTS (
            SELECT FROM leases l WHERE l.provider = c.provider AND l.model = c.model AND l.probe)
        FROM circuits
        WHERE provider = c.provider AND model = c.model AND key_id IN ('*', c.key_id)), false);
END $$;

-- The choices whose breaker and provider have room, and how many jobs they can take together.
-- Members of one provider share its room, which is kept with the first of them.
CREATE TYPE seats AS (choices choice[], providers text[], rooms integer[], total integer);

-- `own_rooms` is the worker's own room by provider, from which `started` is still to be taken.
CREATE FUNCTION free_seats(offer jsonb, wanted integer, own_rooms jsonb, started leases[])
RETURNS seats LANGUAGE plpgsql AS $$
DECLARE
    as_probe boolean := offer -> 'probe';
    c choice;
    p providers;
    room integer;
    free seats := ('{}', '{}', '{}', 0);
BEGIN
    FOR c IN SELECT * FROM jsonb_populate_recordset(NULL::choice, offer -> 'choices') LOOP
        room := own_rooms -> c.provider;
        IF room > 0 AND started <> '{}' THEN
            room := room - (SELECT count(*) FROM unnest(started) WHERE provider = c.provider);
        END IF;
        CONTINUE WHEN room <= 0;
        SELECT * INTO p FROM providers WHERE name = c.provider AND revision = c.revision;
        CONTINUE WHEN NOT FOUND OR p.disabled OR NOT (p.config -> 'enabled')::boolean;
        CONTINUE WHEN NOT breaker_admits(c, as_probe);
        room := CASE WHEN c.provider = ANY (free.providers) THEN 0
                     ELSE greatest(least(provider_room(p), room, wanted), 0) END;
        free := (free.choices || c, free.providers || c.provider, free.rooms || room,
                 least(free.total + room, CASE WHEN as_probe THEN 1 ELSE wanted END));
    END LOOP;
    RETURN free;
END $$;

-- A choice for each of `count` jobs, by weight.
CREATE FUNCTION draw(free seats, count integer) RETURNS choice[] LANGUAGE plpgsql AS $$
DECLARE
    choices choice[] := free.choices;
    names text[] := free.providers;
    rooms integer[] := free.rooms;
    drawn choice[] := '{}';
    best integer;
    best_score float8;
    score float8;
BEGIN
    FOR seat IN 1 .. count LOOP
        best := NULL;
        FOR i IN 1 .. cardinality(choices) LOOP
            CONTINUE WHEN rooms[array_position(names, names[i])] <= 0;
            -- Of exponential variables, each is the least in proportion to its rate.
            score := -ln(1 - random()) / choices[i].weight;
            IF best IS NULL OR score < best_score THEN
                best := i;
                best_score := score;
            END IF;
        END LOOP;
        drawn[seat] := choices[best];
        best := array_position(names, names[best]);
        rooms[best] := rooms[best] - 1;
    END LOOP;
    RETURN drawn;
END $$;
