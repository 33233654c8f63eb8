"""The statements behind a worker's upkeep duties."""

from typing import Any

from orchestrator.db.query import Query, first, first_json, nothing

BATCH = 2000


def live_lanes(*, parked_too: bool = False) -> Query[Any]:
    """Gives the lanes with a job that is `queued`, with one `overdue`, and with one `running`.

    `unheld` has the lane and member of each polled job that waits for a worker to resume it.
    """
    sql = f"""
        SELECT json_build_object(
            'queued', ARRAY(SELECT lane FROM orchestrator.ready_lanes() UNION
                            SELECT lane FROM orchestrator.queue
                            WHERE {parked_too} AND parked_until > '-infinity'),
            'overdue', ARRAY(SELECT DISTINCT lane FROM (
                SELECT lane FROM orchestrator.queue WHERE expires_at <= now()
                ORDER BY expires_at LIMIT {BATCH}) overdue),
            'running', ARRAY(SELECT DISTINCT lane FROM orchestrator.leases WHERE token IS NOT NULL),
            'unheld', ARRAY(SELECT DISTINCT jsonb_build_array(lane, member)
                            FROM orchestrator.leases WHERE token IS NULL))::text"""
    return Query(sql, first_json)


def fail_overdue(lane: str, message: str) -> Query[int]:
    sql = f"""
        SELECT orchestrator.fail_queued(ARRAY(
            SELECT id FROM orchestrator.queue WHERE expires_at <= now() AND lane = %(lane)s
            ORDER BY expires_at LIMIT {BATCH} FOR UPDATE SKIP LOCKED), NULL, %(message)s)"""
    return Query(sql, first, {"lane": lane, "message": message})


def fail_abandoned(lane: str, providers: list[str], message: str) -> Query[int]:
    """Fail a lane's jobs, if its providers really are gone: the caller's view may be stale."""
    sql = f"""
        SELECT orchestrator.fail_queued(ARRAY(
            SELECT id FROM orchestrator.queue WHERE lane = %(lane)s AND parked_until IS NULL
            LIMIT {BATCH} FOR UPDATE SKIP LOCKED), 'route_unavailable', %(message)s)
        WHERE NOT EXISTS (SELECT FROM orchestrator.providers WHERE name = ANY (%(providers)s))"""
    params = {"lane": lane, "providers": providers, "message": message}
    return Query(sql, lambda rows: first(rows) or 0, params)


def forget_stale_rows() -> Query[None]:
    sql = """
        DELETE FROM orchestrator.workers WHERE seen_at < now() - interval '10 min';
        DELETE FROM orchestrator.call_counts WHERE second < now() - interval '2 min';
        DELETE FROM orchestrator.watchers WHERE expires_at < now();
        DELETE FROM orchestrator.waiters WHERE since < now() - interval '1 min';
        DELETE FROM orchestrator.unwanted WHERE since < now() - interval '1 day';
        DELETE FROM orchestrator.turns WHERE ctid = ANY (ARRAY(
            SELECT ctid FROM orchestrator.turns
            WHERE lane <> ALL (ARRAY(SELECT lane FROM orchestrator.ready_lanes()))
            FOR UPDATE SKIP LOCKED));
        SELECT orchestrator.forget_replaced_keys()"""
    return Query(sql, nothing)


def vacuum() -> Query[None]:
    return Query("VACUUM (SKIP_LOCKED) orchestrator.queue, orchestrator.leases", nothing)
