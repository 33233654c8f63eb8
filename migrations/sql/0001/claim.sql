-- The claim. A worker says which members it offers to which lanes; this moves jobs from `queue`
-- to `leases` within every limit. It reads no history, and no job in a blocked lane.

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
        -- A remote job keeps its slot until it is cancelled, but a cancel may fail for a whole day.
        concurrent := concurrent - (SELECT count(*) FROM leases WHERE provider = p.name)
            - (SELECT count(*) FROM unwanted
               WHERE provider = p.name AND since > statement_timestamp() - interval '1 min');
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

CREATE FUNCTION owner_cap(of_owner text) RETURNS integer LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (SELECT max_running FROM owner_limits WHERE owner IN (of_owner, 'default')
            ORDER BY owner = 'default' LIMIT 1);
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

-- Draws up to `wanted` choices by weight, among those whose breaker and provider have room.
-- `own_rooms` is the worker's own room by provider, from which `started` is still to be taken.
CREATE FUNCTION draw(offer jsonb, wanted integer, own_rooms jsonb, started leases[])
RETURNS choice[] LANGUAGE plpgsql AS $$
DECLARE
    c choice;
    p providers;
    admitted choice[] := '{}';
    names text[] := '{}';
    rooms integer[] := '{}';
    drawn choice[] := '{}';
    best integer;
    best_score float8;
    score float8;
    own_room integer;
BEGIN
    FOR c IN SELECT * FROM jsonb_populate_recordset(NULL::choice, offer -> 'choices') LOOP
        own_room := own_rooms -> c.provider;
        IF own_room > 0 AND started <> '{}' THEN
            own_room := own_room - (SELECT count(*) FROM unnest(started) WHERE provider = c.provider);
        END IF;
        CONTINUE WHEN own_room <= 0;
        SELECT * INTO p FROM providers WHERE name = c.provider AND revision = c.revision;
        CONTINUE WHEN NOT FOUND;
        CONTINUE WHEN NOT breaker_admits(c, (offer -> 'probe')::boolean);
        admitted := admitted || c;
        names := names || c.provider;
        rooms := rooms || least(provider_room(p), own_room, wanted);
    END LOOP;

    FOR seat IN 1 .. CASE WHEN (offer -> 'probe')::boolean THEN 1 ELSE wanted END LOOP
        best := NULL;
        FOR i IN 1 .. cardinality(admitted) LOOP
            -- Members of one provider share its room, which is kept with the first of them.
            CONTINUE WHEN rooms[array_position(names, names[i])] <= 0;
            -- Of exponential variables, each is the least in proportion to its rate.
            score := -ln(1 - random()) / admitted[i].weight;
            IF best IS NULL OR score < best_score THEN
                best := i;
                best_score := score;
            END IF;
        END LOOP;
        EXIT WHEN best IS NULL;
        drawn[seat] := admitted[best];
        best := array_position(names, names[best]);
        rooms[best] := rooms[best] - 1;
    END LOOP;
    RETURN drawn;
END $$;

-- One round of turns: locks up to `wanted` jobs, shared among the next owners that may run one.
-- Overflow keeps its own turn, or it would carry the usual one past owners with young jobs.
CREATE FUNCTION next_jobs(in_lane text, at_priority smallint, min_age float8, wanted integer)
RETURNS uuid[] LANGUAGE plpgsql AS $$
DECLARE
    cutoff timestamptz := CASE WHEN min_age = 0 THEN 'infinity'
                               ELSE clock_timestamp() - make_interval(secs => min_age) END;
    any_cap boolean := EXISTS (SELECT FROM owner_limits WHERE max_running IS NOT NULL);
    last_served text COLLATE "C" := coalesce((
        SELECT owner FROM turns
        WHERE lane = in_lane AND priority = at_priority AND overflow = (min_age > 0)), '');
    visited text COLLATE "C" := last_served;
    wrapped boolean := false;
    oldest timestamptz;
    room integer;
    owners text[] := '{}';
    rooms integer[] := '{}';
BEGIN
    WHILE cardinality(owners) < wanted LOOP
        SELECT owner, ready_at INTO visited, oldest FROM queue
        WHERE lane = in_lane AND priority = at_priority AND parked_until IS NULL AND owner > visited
        ORDER BY owner, ready_at LIMIT 1;
        IF NOT FOUND THEN
            EXIT WHEN wrapped OR last_served = '';
            wrapped := true;
            visited := '';
            CONTINUE;
        END IF;
        EXIT WHEN wrapped AND visited > last_served;
        CONTINUE WHEN oldest > cutoff;
        room := CASE WHEN any_cap THEN owner_cap(visited) END;
        IF room IS NOT NULL THEN
            room := room - (SELECT count(*) FROM leases WHERE owner = visited);
            CONTINUE WHEN room <= 0;
        END IF;
        owners := owners || visited;
        rooms := rooms || room;
    END LOOP;
    IF owners = '{}' THEN
        RETURN '{}';
    END IF;

    IF owners[cardinality(owners)] <> last_served THEN
        INSERT INTO turns VALUES (in_lane, at_priority, min_age > 0, owners[cardinality(owners)])
        ON CONFLICT (lane, priority, overflow) DO UPDATE SET owner = excluded.owner;
    END IF;
    RETURN ARRAY(
        SELECT job.id FROM unnest(owners, rooms) AS turn (owner, room), LATERAL (
            SELECT id FROM queue q
            WHERE lane = in_lane AND priority = at_priority AND parked_until IS NULL
              AND q.owner = turn.owner AND ready_at <= cutoff
              -- clock_timestamp() is volatile, which keeps the planner off the expiry index.
              AND expires_at > clock_timestamp()
            ORDER BY ready_at, id LIMIT least(turn.room, wanted / cardinality(owners))
            FOR UPDATE SKIP LOCKED) job);
END $$;

CREATE FUNCTION this_job(job uuid, in_lane text, min_age float8) RETURNS uuid[]
LANGUAGE plpgsql AS $$
DECLARE
    q queue;
BEGIN
    SELECT * INTO q FROM queue WHERE id = job FOR UPDATE SKIP LOCKED;
    IF q.lane = in_lane AND q.parked_until IS NULL AND q.expires_at > clock_timestamp()
        AND q.ready_at <= clock_timestamp() - make_interval(secs => min_age)
        AND ((SELECT count(*) FROM leases WHERE owner = q.owner) >= owner_cap(q.owner)) IS NOT TRUE
    THEN
        RETURN ARRAY[job];
    END IF;
    RETURN '{}';
END $$;

-- Leases each job to its drawn member, and writes the attempt that precedes the call.
CREATE FUNCTION start_attempts(
    ids uuid[], drawn choice[], as_probe boolean, worker_name text, new_token uuid, period interval
) RETURNS leases[] LANGUAGE plpgsql AS $$
DECLARE
    moment timestamptz := clock_timestamp();
    started leases[];
BEGIN
    WITH taken AS (
        DELETE FROM queue WHERE id = ANY (ids)
        RETURNING *, drawn[array_position(ids, id)] AS c
    ), logged AS (
        INSERT INTO calls (generation_id, number, token, worker, provider, model, reason, started_at)
        SELECT id, attempts + 1, new_token, worker_name, (c).provider, (c).model, (c).reason, moment
        FROM taken
    ), counted AS (
        INSERT INTO call_counts (provider, second, calls)
        SELECT (c).provider, date_trunc('second', moment), count(*) FROM taken
        WHERE (c).provider = ANY (ARRAY(
            SELECT name FROM providers WHERE config ->> 'requests_per_minute' IS NOT NULL))
        GROUP BY 1
        ON CONFLICT (provider, second) DO UPDATE SET calls = call_counts.calls + excluded.calls
    ), leased AS (
        INSERT INTO leases AS l (id, lane, priority, owner, ready_at, attempts, spent, deadline,
                                 token, member, provider, model, key_id, probe,
                                 started_at, duration, expires_at)
        SELECT id, lane, priority, owner, ready_at, attempts + 1, spent, deadline,
               new_token, (c).member, (c).provider, (c).model, (c).key_id, as_probe,
               moment, period, moment + period
        FROM taken
        RETURNING l
    )
    SELECT array_agg(l ORDER BY (l).ready_at, (l).id) INTO started FROM leased;
    RETURN started;
END $$;

-- Each lane and priority that has a ready job, at one index probe each.
CREATE FUNCTION ready_lanes() RETURNS TABLE (lane text, priority smallint) LANGUAGE plpgsql AS $$
BEGIN
    lane := '';
    priority := 0;
    LOOP
        SELECT q.lane, q.priority INTO lane, priority FROM queue q
        WHERE parked_until IS NULL
          AND (q.lane, q.priority) >= (ready_lanes.lane, ready_lanes.priority + 1)
        ORDER BY q.lane, q.priority LIMIT 1;
        EXIT WHEN NOT FOUND;
        RETURN NEXT;
    END LOOP;
END $$;

CREATE FUNCTION lease_json(l leases) RETURNS json LANGUAGE sql STABLE
RETURN json_build_object('id', l.id, 'token', l.token, 'lane', l.lane, 'member', l.member,
                         'provider', l.provider, 'key_id', l.key_id, 'probe', l.probe,
                         'attempt', l.attempts, 'spent', l.spent,
                         'polled', CASE WHEN l.polled THEN json_build_object(
                             'age', extract(epoch FROM now() - l.started_at),
                             'crashes', l.crashes) END);

-- `offers` maps a lane to its offers, best first. `repeated` asks for the leases of a claim whose
-- answer was lost. `polls` is the worker's advert for polled providers, if it serves any.
-- `rooms` limits the jobs of a provider, such as a local model, within `slots`. The answer names
-- the ready lanes, so that the worker can offer to new ones.
CREATE FUNCTION claim(
    worker_name text, new_token uuid, period interval, slots integer, offers jsonb,
    only_job uuid, repeated boolean, polls jsonb, rooms jsonb
) RETURNS json LANGUAGE plpgsql AS $$
DECLARE
    ready record;
    drawn choice[];
    ids uuid[];
    waiting integer;
    any_parked boolean;
    lanes text[] := '{}';
    -- Each is a lane at one priority.
    this_one text;
    seen text[] := '{}';
    emptied text[] := '{}';
    started leases[] := '{}';
BEGIN
    -- Limits are exact because claims run one at a time and each statement sees the last commit.
    IF current_setting('transaction_isolation') <> 'read committed' THEN
        RAISE EXCEPTION 'a claim needs the READ COMMITTED isolation level';
    END IF;
    PERFORM pg_advisory_xact_lock(hashtext('orchestrator.claim'));
    IF repeated THEN
        -- Nobody has renewed these, and they must not expire just as their calls begin.
        WITH renewed AS (
            UPDATE leases l SET expires_at = clock_timestamp() + period WHERE token = new_token
            RETURNING l)
        SELECT coalesce(array_agg(l), '{}') INTO started FROM renewed;
    END IF;
    IF polls IS NOT NULL AND cardinality(started) < slots THEN
        started := started || resume_polled(
            worker_name, new_token, period, slots - cardinality(started), polls, only_job);
    END IF;
    any_parked := EXISTS (SELECT FROM queue WHERE parked_until > '-infinity');
    IF any_parked THEN
        UPDATE queue SET parked_until = NULL WHERE id = ANY (ARRAY(
            SELECT id FROM queue WHERE parked_until <= statement_timestamp()
            ORDER BY parked_until LIMIT 1000 FOR UPDATE SKIP LOCKED));
    END IF;

    -- Lanes are shuffled: in a fixed order, one could keep a shared provider to itself. Probes
    -- ignore priority, or one urgent job that always fails would keep a breaker open for all.
    FOR ready IN
        SELECT r.lane, r.priority, o.offer, terms.*
        FROM (SELECT *, random() AS shuffle FROM ready_lanes()) r
        LEFT JOIN jsonb_array_elements(offers -> r.lane) WITH ORDINALITY o (offer, place) ON true,
        LATERAL (SELECT (o.offer -> 'min_age')::float8 AS min_age,
                        (o.offer -> 'probe')::boolean AS probe) terms
        ORDER BY CASE WHEN probe AND min_age = 0 THEN 0 ELSE r.priority END, shuffle, place
    LOOP
        this_one := ready.lane || '/' || ready.priority;
        lanes := array_remove(lanes, ready.lane) || ready.lane;
        seen := array_remove(seen, this_one) || this_one;
        CONTINUE WHEN ready.offer IS NULL;
        WHILE cardinality(started) < slots AND this_one <> ALL (emptied) LOOP
            SELECT count(*) INTO waiting FROM (
                SELECT FROM queue
                WHERE lane = ready.lane AND priority = ready.priority AND parked_until IS NULL
                ORDER BY owner LIMIT slots - cardinality(started) + 1) first;
            drawn := draw(ready.offer, least(waiting, slots - cardinality(started)), rooms, started);
            EXIT WHEN drawn = '{}';
            ids := CASE WHEN only_job IS NULL
                THEN next_jobs(ready.lane, ready.priority, ready.min_age, cardinality(drawn))
                ELSE this_job(only_job, ready.lane, ready.min_age) END;
            EXIT WHEN ids = '{}';
            started := started
                || start_attempts(ids, drawn, ready.probe, worker_name, new_token, period);
            emptied := emptied || CASE WHEN cardinality(ids) = waiting THEN ARRAY[this_one] END;
        END LOOP;
    END LOOP;
    RETURN json_build_object(
        'leases', ARRAY(SELECT lease_json(l) FROM unnest(started) l), 'work', small_work(started),
        'lanes', lanes, 'any_left', NOT seen <@ emptied, 'any_parked', any_parked);
END $$;
