"""What a scrape reads beyond the reports. None of it grows with the number of finished jobs."""

from typing import Any

from orchestrator.db.query import Query, each_json


def queues() -> Query[list[Any]]:
    sql = """
        SELECT to_json(depth)::text FROM (
            SELECT route, queued, backing_off, running,
                   greatest(extract(epoch FROM now() - oldest_queued_at), 0) AS oldest_age
            FROM orchestrator.queue_depth) depth"""
    return Query(sql, each_json)


def spending() -> Query[list[Any]]:
    sql = """SELECT json_build_object('provider', name, 'spent', spent)::text
             FROM orchestrator.providers, orchestrator.provider_purse(name, false)"""
    return Query(sql, each_json)
