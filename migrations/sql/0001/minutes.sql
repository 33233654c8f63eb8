-- Each route's recent history, by the minute.

-- Counts what has finished since the last time, and notes the depths. Anyone may call it, at any time.
CREATE FUNCTION count_minutes() RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    this_minute constant timestamptz := date_trunc('minute', now());
    depth record;
    since timestamptz;
BEGIN
    IF NOT pg_try_advisory_xact_lock(hashtext('orchestrator.minutes')) THEN
        RETURN;
    END IF;
    DELETE FROM minutes WHERE minute < this_minute - interval '25 h';
    -- A removed route leaves queue_depth with its last job, which has still to be counted.
    FOR depth IN
        SELECT route, max(queued) AS queued, max(running) AS running FROM (
            SELECT route COLLATE "C", queued, running FROM queue_depth
            UNION ALL
            SELECT route, 0, 0 FROM minutes
            WHERE minute >= this_minute - interval '5 min' AND queued + running > 0) seen
        GROUP BY route
    LOOP
        -- From the last minute that was counted, and the one before, for a commit that came late.
        SELECT coalesce(max(minute) - interval '1 min', this_minute - interval '24 h') INTO since
        FROM minutes WHERE route = depth.route COLLATE "C";
        INSERT INTO minutes AS m (route, minute, succeeded, failed, cancelled, latencies)
        SELECT depth.route, minute, coalesce(sum(jobs) FILTER (WHERE final_status = 'succeeded'), 0),
               coalesce(sum(jobs) FILTER (WHERE final_status = 'failed'), 0),
               coalesce(sum(jobs) FILTER (WHERE final_status = 'cancelled'), 0),
               coalesce(jsonb_object_agg(bucket, jobs) FILTER (WHERE final_status = 'succeeded'), '{}')
        FROM (SELECT date_trunc('minute', finished_at) AS minute, final_status, count(*) AS jobs,
                     ceil(4 / ln(2) * ln(greatest(
                         date_part('epoch', finished_at - coalesce(start_at, created_at)) * 1000, 1)))
                     AS bucket
              FROM generations WHERE route = depth.route COLLATE "C" AND finished_at >= since
              GROUP BY minute, final_status, bucket) counted
        GROUP BY minute
        ON CONFLICT (route, minute) DO UPDATE
        SET succeeded = excluded.succeeded, failed = excluded.failed, cancelled = excluded.cancelled,
            latencies = excluded.latencies;
        INSERT INTO minutes AS m (route, minute, queued, running)
        VALUES (depth.route, this_minute, depth.queued, depth.running)
        ON CONFLICT (route, minute) DO UPDATE
        SET queued = greatest(m.queued, excluded.queued), running = greatest(m.running, excluded.running);
    END LOOP;
END $$;
