-- Where a queued job stands.

-- Roughly how many jobs will start before this one on its route, from a sample of other owners.
CREATE FUNCTION jobs_ahead(job queue) RETURNS bigint LANGUAGE plpgsql AS $$
DECLARE
    route text := spec_of(job.lane) ->> 'route';
    depth bigint := queued_on(route);
    own bigint := (SELECT count(*) FROM (
        SELECT FROM queue
        WHERE lane = job.lane AND priority = job.priority AND owner = job.owner
          AND parked_until IS NULL AND (ready_at, id) < (job.ready_at, job.id)
        ORDER BY ready_at, id) earlier);
    counted_to constant integer := 1000;
    rival record;
    turns bigint;
    ahead numeric := own;
BEGIN
    FOR rival IN
        SELECT * FROM open_lanes() WHERE priority <= job.priority AND spec_of(lane) ->> 'route' = route
    LOOP
        -- Of its priority, each other owner gets a turn for each of its owner's. Higher ones all go first.
        turns := CASE WHEN rival.priority = job.priority THEN own + 1 ELSE depth END;
        ahead := ahead + coalesce((
            WITH others AS MATERIALIZED (
                SELECT DISTINCT ON (owner) owner, lane FROM lines
                WHERE offered_as = rival.lane COLLATE "C" AND priority = rival.priority
                  AND (owner, lane, priority) <> (job.owner, job.lane, job.priority)
                ORDER BY owner)
            SELECT (SELECT count(*) FROM others) * avg(CASE WHEN jobs = counted_to THEN turns ELSE jobs END)
            FROM (SELECT * FROM others ORDER BY hashtext(owner) LIMIT 50) o, LATERAL (
                SELECT count(*) AS jobs FROM (
                    SELECT FROM queue
                    WHERE lane = o.lane AND priority = rival.priority AND owner = o.owner
                      AND parked_until IS NULL AND ready_at <= now()
                    ORDER BY ready_at LIMIT least(turns, counted_to)) first) sampled), 0);
    END LOOP;
    RETURN least(ahead, greatest(depth - 1, own));
END $$;

-- What holds a job back, other than its members. NULL for nothing.
CREATE FUNCTION holdup(job queue, as_lane text) RETURNS json LANGUAGE plpgsql AS $$
DECLARE
    own purse := owner_purse(job.owner);
    reason text;
    lasting boolean := false;
BEGIN
    IF job.ready_at > now() THEN
        reason := to_char(job.ready_at AT TIME ZONE 'UTC', '"it is scheduled for" YYYY-MM-DD HH24:MI:SS "UTC"');
    ELSIF job.parked_until > now() THEN
        reason := format('it is backing off for %s s after a failed attempt',
                         ceil(extract(epoch FROM job.parked_until - now())));
    ELSIF NOT has_member(as_lane) THEN
        reason := why_unaffordable(job.owner, job.lane, job.quotes);
        lasting := true;
    ELSIF owner_room(job.owner) <= 0 THEN
        lasting := (limits_of(job.owner)).max_running = 0;
        reason := CASE WHEN lasting THEN 'its owner''s max_running is 0' ELSE 'its owner is at max_running' END;
    ELSIF NOT has_member(affordable(as_lane, job.quotes, array_fill(
        own.budget - own.spent - own.reserved, ARRAY[cardinality(job.quotes)])))
    THEN
        reason := 'running jobs have reserved the rest of its owner''s daily_budget';
    ELSIF NOT has_member(affordable(as_lane, job.quotes, ARRAY(
        SELECT p.budget - p.spent - p.reserved
        FROM jsonb_array_elements(spec_of(job.lane) -> 'members') member,
             provider_purse(member ->> 'provider', true) p)))
    THEN
        reason := 'running jobs have reserved the rest of its provider''s daily_budget';
    END IF;
    RETURN CASE WHEN reason IS NOT NULL THEN json_build_object('reason', reason, 'lasting', lasting) END;
END $$;

CREATE FUNCTION place_of(job uuid) RETURNS json LANGUAGE plpgsql AS $$
DECLARE
    q queue := (SELECT queued FROM queue queued WHERE id = job);
    head queue;
    as_lane text;
    held json;
BEGIN
    IF q.id IS NULL THEN
        RETURN NULL;
    END IF;
    as_lane := affordable_lane(q);
    held := holdup(q, as_lane);
    head := first_in_line(q.lane, q.priority, q.owner);
    IF held IS NULL AND head.id <> q.id AND NOT has_member(affordable_lane(head)) THEN
        held := json_build_object('lasting', false, 'reason',
            format('it is behind its owner''s job %s, which is over budget', head.id));
    END IF;
    RETURN json_build_object('lane', as_lane, 'snapshot', spec_of(q.lane), 'holdup', held);
END $$;

CREATE FUNCTION place_in_line(job uuid) RETURNS bigint LANGUAGE plpgsql AS $$
BEGIN
    RETURN (SELECT jobs_ahead(q) + 1 FROM queue q WHERE id = job AND ready_at <= now());
END $$;

-- For a drain: each lane with a job, as it is offered, or else with what holds its jobs back.
CREATE FUNCTION lanes_left() RETURNS json LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN to_json(ARRAY(
        SELECT json_build_object('lane', lane, 'held_job', min(held_job::text), 'lasting', lasting)
        FROM (
            SELECT coalesce(offered_as, l.lane) AS lane,
                   CASE WHEN offered_as IS NULL THEN (first_in_line(l.lane, priority, owner)).id END,
                   offered_as IS NULL AND NOT is_due
                       AND (why = 'budget' OR (limits_of(owner)).max_running = 0) IS TRUE
            FROM (SELECT DISTINCT lane, priority, owner, offered_as, why FROM lines) l,
                 (SELECT EXISTS (SELECT FROM lines WHERE until <= now()) AS is_due) waking
            WHERE head_of(l.lane, priority, owner) IS NOT NULL
            UNION ALL
            SELECT DISTINCT lane, NULL::uuid, false
            FROM (SELECT lane FROM queue WHERE parked_until > '-infinity' OFFSET 0) parked
        ) held (lane, held_job, lasting)
        GROUP BY lane, held_job IS NULL, lasting));
END $$;
