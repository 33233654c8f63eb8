"""What `status` and `doctor` read."""

from typing import Any

from orchestrator.db.query import Query, each_json, first_json
from orchestrator.domain.generation import Money, Record


class Budget(Record):
    provider: str
    daily_budget: Money
    spent_today: Money
    reserved: Money


def routes() -> Query[list[Any]]:
    sql = """
        SELECT to_json(depth)::text FROM (
            SELECT * FROM orchestrator.queue_depth d, LATERAL (
                SELECT count(*) FILTER (WHERE final_status = 'succeeded') AS succeeded_last_hour,
                       count(*) FILTER (WHERE final_status = 'failed') AS failed_last_hour
                FROM orchestrator.generations
                WHERE route = d.route COLLATE "C" AND finished_at > now() - interval '1 h') recent
            ORDER BY route) depth"""
    return Query(sql, each_json)


def budgets() -> Query[list[Budget]]:
    sql = """
        SELECT json_build_object('provider', name, 'daily_budget', budget::text,
                                 'spent_today', spent::text, 'reserved', reserved::text)::text
        FROM orchestrator.providers, orchestrator.provider_purse(name, true)
        WHERE budget IS NOT NULL ORDER BY name"""
    return Query(sql, lambda rows: list(map(Budget.model_validate_json, rows)))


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


def peers() -> Query[list[Any]]:
    sql = """
        SELECT (peer || jsonb_build_object('worker', name))::text
        FROM orchestrator.workers, jsonb_array_elements(peers) peer
        WHERE NOT stopped AND seen_at > now() - interval '15 s'
        ORDER BY peer ->> 'provider', peer ->> 'name'"""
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
