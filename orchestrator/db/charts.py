"""Recent history, from the table `minutes`."""

from datetime import datetime, timedelta

from orchestrator.db.query import Query, all_of
from orchestrator.domain.generation import Record


class Period(Record):
    start: datetime
    # The most that was seen. None where nobody looked.
    queued: int | None
    running: int | None
    succeeded: int
    failed: int
    cancelled: int
    # Successes by ceil(4 * log2(milliseconds)).
    latencies: dict[int, int]


def periods(step: timedelta, count: int, route: str | None) -> Query[list[Period]]:
    """Oldest first. The last is still going on."""
    sql = f"""
        WITH starts AS (
            SELECT date_bin(%(step)s, now(), 'epoch') - %(step)s * back AS start
            FROM generate_series(0, %(count)s - 1) back
        ), chosen AS (
            SELECT date_bin(%(step)s, minute, 'epoch') AS start, * FROM orchestrator.minutes
            WHERE minute >= (SELECT min(start) FROM starts)
              AND {all_of({"route = %(route)s": route})}
        ), counts AS (
            SELECT start, max(queued) AS queued, max(running) AS running,
                   sum(succeeded) AS succeeded, sum(failed) AS failed, sum(cancelled) AS cancelled
            FROM (SELECT start, sum(queued) AS queued, sum(running) AS running,
                         sum(succeeded) AS succeeded, sum(failed) AS failed,
                         sum(cancelled) AS cancelled
                  FROM chosen GROUP BY start, minute) all_routes
            GROUP BY start
        ), times AS (
            SELECT start, json_object_agg(key, jobs) AS latencies
            FROM (SELECT start, key, sum(value::bigint) AS jobs
                  FROM chosen, jsonb_each(latencies) GROUP BY start, key) buckets
            GROUP BY start)
        SELECT json_build_object(
            'start', start, 'queued', queued, 'running', running,
            'succeeded', coalesce(succeeded, 0), 'failed', coalesce(failed, 0),
            'cancelled', coalesce(cancelled, 0), 'latencies', coalesce(latencies, '{{}}'))::text
        FROM starts LEFT JOIN counts USING (start) LEFT JOIN times USING (start) ORDER BY start"""
    params = {"step": step, "count": count, "route": route}
    return Query(sql, lambda rows: list(map(Period.model_validate_json, rows)), params)
