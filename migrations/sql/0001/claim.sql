-- The claim. A worker says which members it offers to which lanes; this moves jobs from `queue`
-- to `leases` within every limit. It reads no history, and no job that is blocked.

-- Locks up to `wanted` jobs, shared among these lines: each one's first, then each one's second.
CREATE FUNCTION lock_jobs(turns turn[], at_priority smallint, min_age float8, wanted integer)
RETURNS queue[] LANGUAGE plpgsql AS $$
DECLARE
    cutoff timestamptz := clock_timestamp() - make_interval(secs => min_age);
BEGIN
    RETURN ARRAY(
        SELECT job.q
        FROM unnest(turns) WITH ORDINALITY t (line, lane, owner, room, place),
             LATERAL (SELECT q, row_number() OVER () AS nth FROM (
                 SELECT q FROM queue q
                 WHERE lane = t.lane AND priority = at_priority AND owner = t.owner
                   AND parked_until IS NULL AND ready_at <= cutoff
                   -- clock_timestamp() is volatile, which keeps the planner off the expiry index.
                   AND expires_at > clock_timestamp()
                 ORDER BY ready_at, id LIMIT least(t.room, wanted / cardinality(turns))
                 FOR UPDATE SKIP LOCKED) locked) job
        ORDER BY job.nth, t.place);
END $$;

CREATE FUNCTION lock_this_job(job uuid, min_age float8) RETURNS queue[] LANGUAGE plpgsql AS $$
DECLARE
    q queue;
BEGIN
    SELECT * INTO q FROM queue WHERE id = job FOR UPDATE SKIP LOCKED;
    IF q.parked_until IS NULL AND q.expires_at > clock_timestamp()
        AND q.ready_at <= clock_timestamp() - make_interval(secs => min_age)
        AND (owner_room(q.owner) <= 0) IS NOT TRUE
    THEN
        RETURN ARRAY[q];
    END IF;
    RETURN '{}';
END $$;

-- Keeps the jobs whose owner and drawn provider can both reserve the most that they may cost.
CREATE FUNCTION within_budgets(
    jobs queue[], drawn choice[], as_lane text,
    OUT kept queue[], OUT kept_drawn choice[], OUT any_set_aside boolean
) LANGUAGE plpgsql AS $$
DECLARE
    job queue;
    quote numeric;
    has_room boolean;
    p purse;
    owners text[] := '{}';
    owners_left numeric[] := '{}';
    providers text[] := '{}';
    providers_left numeric[] := '{}';
    turned_away text[] := '{}';
    confirmed text[] := '{}';
    owner_at integer;
    provider_at integer;
BEGIN
    kept := '{}';
    kept_drawn := '{}';
    any_set_aside := false;
    FOR i IN 1 .. cardinality(jobs) LOOP
        job := jobs[i];
        CONTINUE WHEN job.owner = ANY (turned_away);  -- Its jobs start in order.
        IF job.owner <> ALL (owners) THEN
            p := owner_purse(job.owner);
            owners := owners || job.owner;
            owners_left := owners_left || (p.budget - p.spent - p.reserved);
        END IF;
        IF drawn[i].provider <> ALL (providers) THEN
            p := provider_purse(drawn[i].provider, true);
            providers := providers || drawn[i].provider;
            providers_left := providers_left || (p.budget - p.spent - p.reserved);
        END IF;
        owner_at := array_position(owners, job.owner);
        provider_at := array_position(providers, drawn[i].provider);
        quote := job.quotes[drawn[i].member + 1];
        has_room := fits(quote, least(owners_left[owner_at], providers_left[provider_at]));
        -- A line is diverted for its first job. One behind it may be able to pay for more.
        IF NOT has_room OR (strpos(as_lane, '$') > 0 AND job.quotes::text || job.owner <> ALL (confirmed))
        THEN
            IF divert(job, as_lane) THEN
                has_room := false;
                any_set_aside := true;
            -- Otherwise only reservations are in the way, and running attempts may yet release them.
            ELSIF NOT fits(quote, owners_left[owner_at]) THEN
                PERFORM set_aside(job.lane, job.priority, job.owner, 'running', NULL);
                any_set_aside := true;
            END IF;
            confirmed := confirmed || (job.quotes::text || job.owner);
        END IF;
        IF has_room THEN
            owners_left[owner_at] := owners_left[owner_at] - quote;
            providers_left[provider_at] := providers_left[provider_at] - quote;
            kept := kept || job;
            kept_drawn := kept_drawn || drawn[i];
        ELSE
            turned_away := turned_away || job.owner;
        END IF;
    END LOOP;
END $$;

-- Leases each job to its drawn member, and writes the attempt that precedes the call.
CREATE FUNCTION start_attempts(
    jobs queue[], drawn choice[], as_probe boolean, worker_name text, new_token uuid, period interval
) RETURNS leases[] LANGUAGE plpgsql AS $$
DECLARE
    moment timestamptz := clock_timestamp();
    here bigint := this_database();
    started leases[];
BEGIN
    WITH taken AS (
        SELECT j.*, drawn[ordinality] AS c, quotes[drawn[ordinality].member + 1] AS quote
        FROM unnest(jobs) WITH ORDINALITY j
    ), dequeued AS (
        DELETE FROM queue WHERE id = ANY (ARRAY(SELECT id FROM taken))
    ), logged AS (
        INSERT INTO calls (generation_id, number, token, worker, provider, model, reason, started_at,
                           cost, cost_status)
        SELECT id, attempts + 1, new_token, worker_name, (c).provider, (c).model, (c).reason, moment,
               quote, CASE WHEN quote IS NULL THEN 'unpriced' ELSE 'possibly_billed' END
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
                                 quotes, token, member, provider, model, key_id, probe, reserved,
                                 granted_in, started_at, duration, expires_at)
        SELECT id, lane, priority, owner, ready_at, attempts + 1, spent, deadline,
               quotes, new_token, (c).member, (c).provider, (c).model, (c).key_id, as_probe, quote,
               here, moment, period, moment + period
        FROM taken
        RETURNING l
    )
    SELECT array_agg(l ORDER BY (l).ready_at, (l).id) INTO started FROM leased;
    RETURN started;
END $$;

-- An offer to the open lines of one lane at one priority. It is `contested` if there are others.
CREATE TYPE opening AS (
    lane text, priority smallint, offer jsonb, min_age float8, probe boolean, contested boolean
);

-- One round of turns: the jobs to start, and a member for each. Overflow keeps its own turn, or it
-- would carry the usual one past owners with young jobs.
CREATE FUNCTION deal(
    o opening, free seats, only_job uuid,
    OUT jobs queue[], OUT drawn choice[], OUT turns turn[], OUT any_set_aside boolean
) LANGUAGE plpgsql AS $$
DECLARE
    last_served text := coalesce((
        SELECT owner FROM turns
        WHERE lane = o.lane AND priority = o.priority AND overflow = (o.min_age > 0)), '');
    walk record;
    paid record;
    served text;
BEGIN
    IF only_job IS NULL THEN
        walk := next_turns(o.lane, o.priority, last_served, o.min_age, free.total);
        turns := walk.turns;
        any_set_aside := walk.any_set_aside;
        jobs := CASE WHEN turns = '{}' THEN '{}'
                     ELSE lock_jobs(turns, o.priority, o.min_age, free.total) END;
    ELSE
        jobs := lock_this_job(only_job, o.min_age);
        turns := ARRAY(SELECT (NULL, lane, owner, NULL)::turn FROM unnest(jobs));
        any_set_aside := false;
    END IF;
    drawn := draw(free, cardinality(jobs));
    IF jobs <> '{}' AND any_budget() THEN
        paid := within_budgets(jobs, drawn, o.lane);
        jobs := paid.kept;
        drawn := paid.kept_drawn;
        any_set_aside := any_set_aside OR paid.any_set_aside;
    END IF;
    IF only_job IS NOT NULL THEN
        RETURN;
    END IF;

    -- Where no job can start, the turn passes on all the same.
    served := coalesce(jobs[cardinality(jobs)].owner, walk.reached, turns[cardinality(turns)].owner);
    IF served <> last_served OR (jobs <> '{}' AND o.contested AND walk.wrapped) THEN
        INSERT INTO turns AS t VALUES (o.lane, o.priority, o.min_age > 0, served, clock_timestamp())
        ON CONFLICT (lane, priority, overflow) DO UPDATE
        SET owner = excluded.owner,
            round_began = CASE WHEN walk.wrapped AND jobs <> '{}' THEN excluded.round_began
                               ELSE t.round_began END;
    END IF;
END $$;

-- The lane whose round of turns began first goes first, so owners take turns across lanes too.
-- Probes ignore priority, or one urgent job that always fails would keep a breaker open for all.
CREATE FUNCTION openings(offers jsonb, only_job uuid) RETURNS SETOF opening LANGUAGE plpgsql AS $$
BEGIN
    RETURN QUERY
    SELECT r.lane, r.priority, o.offer, terms.min_age, terms.probe, r.contested
    FROM (SELECT *, count(*) OVER () > 1 AS contested,
                 (SELECT max(round_began) FROM turns t
                  WHERE t.lane = waiting.lane AND t.priority = waiting.priority) AS round_began
          FROM (SELECT lane COLLATE "C", priority FROM open_lanes() WHERE only_job IS NULL
                UNION ALL
                SELECT affordable_lane(q), priority FROM queue q WHERE id = only_job) waiting) r
    LEFT JOIN jsonb_array_elements(offers -> r.lane) WITH ORDINALITY o (offer, place) ON true,
    LATERAL (SELECT (o.offer -> 'min_age')::float8 AS min_age,
                    (o.offer -> 'probe')::boolean AS probe) terms
    ORDER BY CASE WHEN probe AND min_age = 0 THEN 0 ELSE r.priority END,
             round_began NULLS FIRST, r.lane, place;
END $$;

CREATE FUNCTION lease_json(l leases) RETURNS json LANGUAGE sql STABLE
RETURN json_build_object('id', l.id, 'token', l.token, 'lane', l.lane, 'member', l.member,
                         'provider', l.provider, 'key_id', l.key_id, 'probe', l.probe,
                         'attempt', l.attempts, 'spent', l.spent, 'reserved', l.reserved::text,
                         'polled', CASE WHEN l.polled THEN json_build_object(
                             'age', extract(epoch FROM now() - l.started_at),
                             'crashes', l.crashes) END);

-- `offers` maps a lane to its offers, best first. `repeated` asks for the leases of a claim whose
-- answer was lost. `polls` is the worker's advert for polled providers, if it serves any.
-- `rooms` limits the jobs of a provider, such as a local model, within `slots`. The answer names
-- the open lanes, so that the worker can offer to new ones, and says if it should claim `again`.
CREATE FUNCTION claim(
    worker_name text, new_token uuid, period interval, slots integer, offers jsonb,
    only_job uuid, repeated boolean, polls jsonb, rooms jsonb
) RETURNS json LANGUAGE plpgsql AS $$
DECLARE
    o opening;
    free seats;
    dealt record;
    next_due timestamptz;
    is_open boolean;
    again boolean;
    lanes text[] := '{}';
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
    next_due := wake_due();
    again := (next_due <= statement_timestamp()) IS TRUE;

    FOR o IN SELECT * FROM openings(offers, only_job) LOOP
        is_open := o.lane <> ALL (lanes) OR only_job IS NOT NULL OR has_open_line(o.lane, o.priority);
        lanes := array_remove(lanes, o.lane) || o.lane;
        WHILE is_open AND o.offer IS NOT NULL AND cardinality(started) < slots LOOP
            free := free_seats(o.offer, slots - cardinality(started), rooms, started);
            EXIT WHEN free.total = 0;
            dealt := deal(o, free, only_job);
            IF dealt.any_set_aside THEN
                next_due := clock_timestamp();
                -- A line may have moved to another lane, or have stood before one that can run.
                again := again OR (only_job IS NULL AND any_open_line());
            END IF;
            EXIT WHEN dealt.jobs = '{}';
            started := started
                || start_attempts(dealt.jobs, dealt.drawn, o.probe, worker_name, new_token, period);
            PERFORM tidy_lines(dealt.turns, o.lane, o.priority);
            is_open := has_open_line(o.lane, o.priority);
        END LOOP;
    END LOOP;
    RETURN json_build_object(
        'leases', ARRAY(SELECT lease_json(l) FROM unnest(started) l), 'work', small_work(started),
        'lanes', lanes, 'any_left', lanes <> '{}' AND any_open_line(),
        'again', again,
        -- A time that comes, and a lease that ends, send no notification.
        'due_soon', next_due IS NOT NULL AND (next_due < clock_timestamp() + interval '1 s'
                                              OR EXISTS (SELECT FROM leases)));
END $$;
