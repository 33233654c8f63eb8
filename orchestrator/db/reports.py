"""What `status` and `doctor` read."""

from typing import Any

from orchestrator.db.query import Query, each_json, first_json


def routes() -> Query[list[Any]]:
    # Ids begin with their time in milliseconds, so the last hour is a range of the primary key.
    sql = """
        SELECT to_json(depth)::text FROM (
            SELECT route, queued, backing_off, running, oldest_queued_at,
                   coalesce(succeeded, 0) AS succeeded_last_hour,
                   coalesce(failed, 0) AS failed_last_hour
            FROM orchestrator.queue_depth LEFT JOIN (
                SELECT route, count(*) FILTER (WHERE final_status = 'succeeded') AS succeeded,
                       count(*) FILTER (WHERE final_status = 'failed') AS failed
                FROM orchestrator.generations
                WHERE id > (SELECT rpad(lpad(to_hex(
                    (extract(epoch FROM now()) * 1000)::bigint - 3600000), 12, '0'), 32, '0')::uuid)
                GROUP BY route) recent USING (route)
            ORDER BY route) depth"""
    return Query(sql, each_json)


def breakers() -> Query[list[Any]]:
    sql = "SELECT to_json(b)::text FROM orchestrator.breakers b ORDER BY provider, model"
    return Query(sql, each_json)


def workers() -> Query[list[Any]]:
    sql = """
        SELECT to_json(w)::text FROM (
            SELECT name, routes, ARRAY(SELECT jsonb_object_keys(keys) ORDER BY 1) AS providers,
                   concurrency, running, seen_at, processes
            FROM orchestrator.workers
            WHERE NOT stopped AND seen_at > now() - interval '1 min' ORDER BY name) w"""
    return Query(sql, each_json)


def server() -> Query[Any]:
    sql = """
        SELECT json_build_object(
            'version', current_setting('server_version_num')::integer / 10000,
            'encoding', current_setting('server_encoding'),
            'durable', current_setting('fsync') = 'on'
                       AND current_setting('synchronous_commit') <> 'off',
            'oldest_transaction', (
                SELECT json_build_object('pid', pid, 'application', application_name,
                                         'seconds', extract(epoch FROM now() - xact_start))
                FROM pg_stat_activity
                WHERE datname = current_database() AND backend_type = 'client backend'
                  AND pid <> pg_backend_pid() AND xact_start IS NOT NULL
                ORDER BY xact_start LIMIT 1))::text"""
    return Query(sql, first_json)
