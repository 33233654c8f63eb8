-- What admins read with SQL, and the JSON form of a job.

CREATE VIEW jobs AS
SELECT g.id,
       coalesce(g.final_status,
                (SELECT 'running' FROM leases l WHERE l.id = g.id), 'queued') AS status,
       g.route, g.owner, g.key, g.priority, g.prompt, g.params, g.inputs, g.mask, g.metadata,
       coalesce(g.warnings, '[]') AS warnings, g.error, g.created_at, g.start_at, g.finished_at,
       coalesce(g.outputs, '[]') AS outputs
FROM generations g;

CREATE VIEW attempts AS
SELECT c.generation_id AS job_id, c.number, g.route, g.owner, c.provider, c.model, c.reason,
       c.worker, c.outcome, c.error ->> 'code' AS error_code, c.error ->> 'message' AS error_message,
       c.counted, c.repeats, c.billed, c.cost, c.cost_status, c.input_tokens, c.output_tokens, c.usage,
       c.request_id, c.started_at, c.latency_ms
FROM calls c LEFT JOIN generations g ON g.id = c.generation_id;

CREATE VIEW usage AS
SELECT day, owner, provider, attempts, outputs, input_tokens, output_tokens,
       known + estimated + possibly_billed AS cost, known, estimated, possibly_billed, unpriced
FROM ledger WHERE owner <> '';

CREATE VIEW overrides AS
SELECT owner, max_running, max_queued, daily_budget FROM owner_limits WHERE NOT from_file;

-- Counts no queued job but those that back off. A lane's untried jobs expire in the order of their age.
CREATE FUNCTION lane_depths()
RETURNS TABLE (snapshot_id integer, queued numeric, backing_off bigint, running bigint, oldest timestamptz)
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN QUERY
    SELECT d.snapshot_id, sum(jobs), 0::bigint, 0::bigint, NULL::timestamptz FROM depths d
    WHERE d.snapshot_id > 0 GROUP BY 1 HAVING sum(jobs) <> 0
    UNION ALL
    SELECT split_part(lane, ':', 1)::integer, 0, count(*), 0, NULL FROM queue
    WHERE parked_until > '-infinity' GROUP BY 1
    UNION ALL
    SELECT split_part(lane, ':', 1)::integer, 0, 0, count(*), NULL FROM leases GROUP BY 1
    UNION ALL
    SELECT split_part(l.lane, ':', 1)::integer, 0, 0, 0, least(
        CASE WHEN l.ready_at <= now() THEN l.ready_at END,
        (SELECT ready_at FROM queue WHERE lane = l.lane COLLATE "C" AND attempts > 0
         ORDER BY ready_at LIMIT 1))
    FROM queued_lanes() l;
END $$;

CREATE VIEW queue_depth AS
SELECT route, sum(queued)::bigint AS queued, sum(backing_off)::bigint AS backing_off,
       sum(running)::bigint AS running, min(oldest) AS oldest_queued_at
FROM (
    SELECT s.spec ->> 'route', queued, backing_off, running, oldest
    FROM lane_depths() d JOIN snapshots s ON s.id = d.snapshot_id
    UNION ALL
    SELECT name, 0, 0, 0, NULL FROM routes
) AS parts (route, queued, backing_off, running, oldest)
GROUP BY route;

-- A key's own circuit shows only while it is open.
CREATE VIEW breakers AS
SELECT provider, model, nullif(key_id, '*') AS key_id,
       CASE WHEN probe_at IS NULL AND paused_until > now() THEN 'paused'
            WHEN probe_at IS NULL THEN 'closed'
            WHEN EXISTS (SELECT FROM leases l
                         WHERE l.provider = c.provider AND l.model = c.model AND l.probe)
                THEN 'probing'
            ELSE 'open' END AS state,
       nullif(changed_at, '-infinity') AS changed_at, probe_at,
       CASE WHEN paused_until > now() THEN paused_until END AS paused_until,
       error ->> 'code' AS error_code, error ->> 'message' AS error_message
FROM circuits c WHERE key_id = '*' OR probe_at IS NOT NULL;

CREATE FUNCTION describe(job uuid, of_owner text DEFAULT NULL) RETURNS json
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (
        SELECT to_json(described) FROM (
            SELECT j.*, ARRAY(
                SELECT to_json(attempt) FROM (
                    SELECT number, provider, model, reason, worker, outcome, error, counted, repeats,
                           billed, cost::text, cost_status, input_tokens, output_tokens, usage,
                           request_id, started_at, latency_ms
                    FROM calls WHERE generation_id = job ORDER BY number) attempt) AS attempts
            FROM jobs j WHERE j.id = job AND j.owner = coalesce(of_owner, j.owner)) described);
END $$;
