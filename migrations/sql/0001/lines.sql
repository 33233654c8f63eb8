-- Whose turn it is. A line is one owner's jobs in one lane at one priority.
--
-- Claims walk the open rows of `lines`, and set aside those of owners who cannot run, so blocked
-- owners cost nothing. Whatever adds a job adds a row, which waits for nobody. Rows are changed or
-- deleted only under the claim's lock, and a line's last one only by a statement that sees no job.

CREATE FUNCTION spec_of(lane text) RETURNS jsonb LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (SELECT spec FROM snapshots WHERE id = split_part(lane, ':', 1)::integer);
END $$;

CREATE FUNCTION note_arrivals() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    WITH counted AS (
        INSERT INTO orchestrator.depths
        SELECT split_part(lane, ':', 1)::integer, count(*) FROM arrived GROUP BY 1)
    INSERT INTO orchestrator.lines (lane, priority, owner, offered_as)
    SELECT DISTINCT lane, priority, owner, lane FROM arrived WHERE parked_until IS NULL;
    RETURN NULL;
END $$;

CREATE FUNCTION note_departures() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO orchestrator.depths
    SELECT split_part(lane, ':', 1)::integer, -count(*) FROM departed GROUP BY 1;
    RETURN NULL;
END $$;

CREATE TRIGGER arrivals AFTER INSERT ON queue REFERENCING NEW TABLE AS arrived
FOR EACH STATEMENT EXECUTE FUNCTION note_arrivals();

CREATE TRIGGER departures AFTER DELETE ON queue REFERENCING OLD TABLE AS departed
FOR EACH STATEMENT EXECUTE FUNCTION note_departures();

-- Adds the changes up, once there are enough of them to slow a reader.
CREATE FUNCTION fold_depths() RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    -- Under a stricter isolation level, a race would abort the caller's transaction.
    IF current_setting('transaction_isolation') = 'read committed'
        AND EXISTS (SELECT FROM depths WHERE snapshot_id > 0 ORDER BY snapshot_id OFFSET 200)
    THEN
        WITH changes AS (
            DELETE FROM depths WHERE ctid = ANY (ARRAY(
                SELECT ctid FROM depths WHERE snapshot_id > 0 FOR UPDATE SKIP LOCKED))
            RETURNING *)
        INSERT INTO depths
        SELECT snapshot_id, sum(jobs) FROM changes GROUP BY 1 HAVING sum(jobs) <> 0;
    END IF;
END $$;

CREATE FUNCTION queued_on(of_route text) RETURNS bigint LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (
        SELECT coalesce(sum(jobs), 0)
        FROM (SELECT snapshot_id, sum(jobs) AS jobs FROM depths WHERE snapshot_id > 0 GROUP BY 1) d
        WHERE (SELECT spec ->> 'route' FROM snapshots WHERE id = d.snapshot_id) = of_route);
END $$;

-- Each lane that has a job, at one index probe each.
CREATE FUNCTION queued_lanes() RETURNS TABLE (lane text, expires_at timestamptz, ready_at timestamptz)
LANGUAGE plpgsql STABLE AS $$
BEGIN
    lane := '';
    LOOP
        SELECT q.lane, q.expires_at, q.ready_at INTO lane, expires_at, ready_at FROM queue q
        WHERE q.lane > queued_lanes.lane ORDER BY q.lane, q.expires_at LIMIT 1;
        EXIT WHEN NOT FOUND;
        RETURN NEXT;
    END LOOP;
END $$;

-- Each lane and priority that has an open line, likewise.
CREATE FUNCTION open_lanes() RETURNS TABLE (lane text, priority smallint) LANGUAGE plpgsql AS $$
BEGIN
    lane := '';
    priority := 0;
    LOOP
        SELECT l.offered_as, l.priority INTO lane, priority FROM lines l
        WHERE l.offered_as IS NOT NULL
          AND (l.offered_as, l.priority) >= (open_lanes.lane, open_lanes.priority + 1)
        ORDER BY l.offered_as, l.priority LIMIT 1;
        EXIT WHEN NOT FOUND;
        RETURN NEXT;
    END LOOP;
END $$;

CREATE FUNCTION has_open_line(as_lane text, at_priority smallint) RETURNS boolean
LANGUAGE plpgsql AS $$
BEGIN
    RETURN (SELECT true FROM lines WHERE offered_as = as_lane AND priority = at_priority
            ORDER BY owner LIMIT 1) IS TRUE;
END $$;

CREATE FUNCTION any_open_line() RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    RETURN (SELECT true FROM lines WHERE offered_as > '' ORDER BY offered_as LIMIT 1) IS TRUE;
END $$;

-- When the line's first job is ready, or NULL if it has none.
CREATE FUNCTION head_of(in_lane text, at_priority smallint, of_owner text) RETURNS timestamptz
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (SELECT ready_at FROM queue
            WHERE lane = in_lane AND priority = at_priority AND owner = of_owner
              AND parked_until IS NULL
            ORDER BY ready_at LIMIT 1);
END $$;

CREATE FUNCTION first_in_line(in_lane text, at_priority smallint, of_owner text) RETURNS queue
LANGUAGE plpgsql AS $$
BEGIN
    RETURN (SELECT q FROM queue q
            WHERE lane = in_lane AND priority = at_priority AND owner = of_owner
              AND parked_until IS NULL
            ORDER BY ready_at, id LIMIT 1);
END $$;

-- Takes a line out of the walk or, given `as_lane`, has it offered the members of that lane.
-- It comes back within ten minutes whatever happens, in case a change of limits raced with this.
CREATE FUNCTION set_aside(in_lane text, at_priority smallint, of_owner text, cause text, as_lane text)
RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    back_at timestamptz := least(
        clock_timestamp() + interval '5 min' * (1 + random()),
        -- By when the claim began, since its budgets may have been yesterday's.
        (utc_day(statement_timestamp()) + 1)::timestamp AT TIME ZONE 'UTC');
BEGIN
    WITH was_open AS (
        DELETE FROM lines WHERE offered_as = in_lane AND priority = at_priority AND owner = of_owner
                            AND lane = in_lane
    ), was_aside AS (
        DELETE FROM lines WHERE why IS NOT NULL AND owner = of_owner
                            AND lane = in_lane AND priority = at_priority
    )
    INSERT INTO lines (lane, priority, owner, offered_as, why, until)
    SELECT in_lane, at_priority, of_owner, as_lane, cause,
           CASE WHEN cause = 'start' THEN head ELSE back_at END
    FROM head_of(in_lane, at_priority, of_owner) head WHERE head IS NOT NULL;
END $$;

-- Asks the next claim to reopen these owners' lines. Reopening them here could miss one that a
-- claim is setting aside just now.
CREATE FUNCTION look_again(owners text[]) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO lines (lane, priority, owner, why, until)
    SELECT DISTINCT '', 0, owner, 'changed', now() FROM unnest(owners) owner;
END $$;

-- Offers a job's line as the lane that the job can pay for, if that is another. Says whether it was.
CREATE FUNCTION divert(job queue, offered_as text) RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    lane text := affordable_lane(job);
BEGIN
    IF lane <> offered_as THEN
        PERFORM set_aside(job.lane, job.priority, job.owner, 'budget',
                          CASE WHEN has_member(lane) THEN lane END);
    END IF;
    RETURN lane <> offered_as;
END $$;

-- Or a line would wait for a seat at a busy member that it cannot pay for, with another idle.
CREATE FUNCTION divert_owners(owners text[]) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    line record;
    head queue;
BEGIN
    FOR line IN
        SELECT DISTINCT lane, priority, owner FROM open_lanes(), unnest(owners) owner
        WHERE strpos(lane, '$') = 0 AND length(replace(split_part(lane, ':', 2), '-', '')) > 1
    LOOP
        head := first_in_line(line.lane, line.priority, line.owner);
        IF head.ready_at <= clock_timestamp() THEN
            PERFORM divert(head, head.lane);
        END IF;
    END LOOP;
END $$;

-- Reopens the lines, and unparks the jobs, whose time has come. Says when the next one's does.
CREATE FUNCTION wake_due() RETURNS timestamptz LANGUAGE plpgsql AS $$
DECLARE
    moment timestamptz := clock_timestamp();
    owners text[];
    next_line timestamptz;
    next_job timestamptz;
BEGIN
    SELECT (SELECT until FROM lines WHERE until > '-infinity' ORDER BY until LIMIT 1),
           (SELECT parked_until FROM queue WHERE parked_until > '-infinity'
            ORDER BY parked_until LIMIT 1)
    INTO next_line, next_job;
    IF next_line <= moment THEN
        owners := ARRAY(SELECT owner FROM lines WHERE until <= moment ORDER BY until LIMIT 256);
        WITH woken AS (DELETE FROM lines WHERE why IS NOT NULL AND owner = ANY (owners) RETURNING *)
        INSERT INTO lines (lane, priority, owner, offered_as)
        SELECT lane, priority, owner, lane FROM woken WHERE lane <> '';
        next_line := (SELECT until FROM lines WHERE until > '-infinity' ORDER BY until LIMIT 1);
    END IF;
    IF next_job <= moment THEN
        WITH unparked AS (
            UPDATE queue SET parked_until = NULL WHERE id = ANY (ARRAY(
                SELECT id FROM queue WHERE parked_until <= moment
                ORDER BY parked_until LIMIT 1000 FOR UPDATE SKIP LOCKED))
            RETURNING lane, priority, owner
        ), opened AS (
            INSERT INTO lines (lane, priority, owner, offered_as)
            SELECT DISTINCT lane, priority, owner, lane FROM unparked RETURNING owner)
        SELECT owners || array_agg(owner) INTO owners FROM opened;
        next_job := moment + interval '0.1 s';  -- Any that are left, or locked, wait for the next poll.
    END IF;
    IF owners IS NOT NULL AND any_budget() THEN
        PERFORM divert_owners(owners);
        next_line := least(next_line, moment + interval '0.1 s');
    END IF;
    RETURN least(next_line, next_job);
END $$;

-- A line that has its turn. `room` is NULL where its owner has no max_running.
CREATE TYPE turn AS (line tid, lane text, owner text, room integer);

-- The next `wanted` lines after `last_served` that may run a job of that age. It passes over only
-- so many, to keep the claim short: `reached` then says how far it came.
CREATE FUNCTION next_turns(
    as_lane text, at_priority smallint, last_served text, min_age float8, wanted integer,
    OUT turns turn[], OUT wrapped boolean, OUT any_set_aside boolean, OUT reached text
) LANGUAGE plpgsql AS $$
DECLARE
    any_limit boolean := any_owner_limit();
    visited text COLLATE "C" := last_served;
    passed integer := 0;
    t turn;
    head timestamptz;
BEGIN
    turns := '{}';
    wrapped := false;
    any_set_aside := false;
    WHILE cardinality(turns) < wanted LOOP
        SELECT ctid, lane, owner INTO t.line, t.lane, t.owner FROM lines
        WHERE offered_as = as_lane AND priority = at_priority AND owner > visited
        ORDER BY owner LIMIT 1;
        IF NOT FOUND THEN
            EXIT WHEN wrapped OR last_served = '';
            wrapped := true;
            visited := '';
            CONTINUE;
        END IF;
        visited := t.owner;
        EXIT WHEN wrapped AND visited > last_served;
        head := head_of(t.lane, at_priority, t.owner);
        t.room := CASE WHEN any_limit THEN owner_room(t.owner) END;
        IF head IS NULL OR head > clock_timestamp() OR t.room <= 0 THEN
            PERFORM set_aside(t.lane, at_priority, t.owner,
                              CASE WHEN t.room <= 0 THEN 'running' ELSE 'start' END, NULL);
            any_set_aside := true;
        ELSIF head <= clock_timestamp() - make_interval(secs => min_age) THEN
            turns := turns || t;
            CONTINUE;
        END IF;
        passed := passed + 1;
        IF passed >= wanted + 32 THEN
            reached := visited;
            EXIT;
        END IF;
    END LOOP;
END $$;

-- After their turns, leaves one row for each of these lines that still has a job.
CREATE FUNCTION tidy_lines(turns turn[], as_lane text, at_priority smallint) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    DELETE FROM lines WHERE ctid = ANY (ARRAY(
        SELECT l.ctid FROM unnest(turns) t, LATERAL (
            SELECT ctid FROM lines
            WHERE offered_as = as_lane AND priority = at_priority AND owner = t.owner AND lane = t.lane
            OFFSET 0) l
        WHERE l.ctid <> t.line OR head_of(t.lane, at_priority, t.owner) IS NULL));
END $$;

-- No claim walks a lane that has no offer, so its lines outlast their cancelled or expired jobs.
CREATE FUNCTION forget_empty_lanes() RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM pg_advisory_xact_lock(hashtext('orchestrator.claim'));
    DELETE FROM lines
    WHERE offered_as = ANY (ARRAY(SELECT lane FROM open_lanes() EXCEPT SELECT lane FROM queued_lanes()))
      AND why IS NULL;
    DELETE FROM turns WHERE lane <> ALL (ARRAY(
        SELECT lane FROM open_lanes() UNION SELECT lane FROM queued_lanes()));
END $$;
