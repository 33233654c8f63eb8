-- What each role may do. Run it as the schema's owner after every migration: until then, a new
-- table is closed to them all. It replaces their old rights in one transaction.
--
-- Only the owner can change a provider's entry, a route or a webhook's. Whoever can change an entry
-- can have the workers send any of their secrets to an address of their choice.

BEGIN;
SET LOCAL search_path = orchestrator;

REVOKE ALL ON ALL TABLES IN SCHEMA orchestrator
    FROM orchestrator_worker, orchestrator_backend, orchestrator_monitor;
GRANT USAGE ON SCHEMA orchestrator
    TO orchestrator_worker, orchestrator_backend, orchestrator_monitor;

-- Every method of Client, which `serve` and the commands use too.
GRANT SELECT ON ALL TABLES IN SCHEMA orchestrator TO orchestrator_backend, orchestrator_worker;
GRANT INSERT
    ON generations, queue, lines, depths, uploads, litter, watchers, waiters, deliveries, hangups,
       unwanted, ledger, owner_limits, api_keys
    TO orchestrator_backend, orchestrator_worker;
GRANT UPDATE
    ON generations, calls, depths, uploads, litter, watchers, waiters, ledger, owner_limits, circuits
    TO orchestrator_backend, orchestrator_worker;
GRANT DELETE
    ON generations, calls, queue, leases, depths, uploads, litter, watchers, waiters, deliveries,
       owner_limits
    TO orchestrator_backend, orchestrator_worker;
-- Erasing an account.
GRANT DELETE ON lines, turns, unanswered, api_keys, ledger TO orchestrator_backend, orchestrator_worker;
GRANT UPDATE (revoked_at) ON api_keys TO orchestrator_backend, orchestrator_worker;
GRANT UPDATE (disabled) ON providers TO orchestrator_backend, orchestrator_worker;
-- A cancel locks these rows, which takes the right to update some column.
GRANT UPDATE (priority) ON queue, leases TO orchestrator_backend;

-- `worker` and `serve`.
GRANT INSERT, UPDATE, DELETE
    ON calls, queue, lines, leases, turns, call_counts, circuits, hangups, unwanted, deliveries,
       workers, minutes, logins, unanswered
    TO orchestrator_worker;
GRANT UPDATE (swept_to) ON routes TO orchestrator_worker;
GRANT UPDATE (failures, probes, probe_at, error, failed_at, seen_at) ON webhooks
    TO orchestrator_worker;
-- Workers vacuum these. Before PostgreSQL 17 only an owner can, and they are left to autovacuum.
DO $$ BEGIN
    IF current_setting('server_version_num')::integer >= 170000 THEN
        EXECUTE 'GRANT MAINTAIN ON queue, leases, lines, depths, deliveries TO orchestrator_worker';
    END IF;
END $$;

-- Counts and states, with no owner and no prompt. A provider's message may quote a prompt.
GRANT SELECT ON queue_depth TO orchestrator_monitor;
GRANT SELECT (provider, model, state, changed_at, probe_at, paused_until, error_code) ON breakers
    TO orchestrator_monitor;
-- `queue_depth` calls a function, which reads these with its caller's rights.
GRANT SELECT ON depths TO orchestrator_monitor;
GRANT SELECT (lane, attempts, ready_at, expires_at, parked_until) ON queue TO orchestrator_monitor;
GRANT SELECT (lane) ON leases TO orchestrator_monitor;

COMMIT;
