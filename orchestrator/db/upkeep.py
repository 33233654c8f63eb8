"""The statements behind a worker's upkeep duties."""

from orchestrator.db.query import Query, first, first_json, nothing
from orchestrator.domain.generation import Record

BATCH = 2000


class Waiting(Record):
    """Queued jobs of a lane. Where their line is held, `held_job` is the first of one."""

    lane: str
    held_job: str | None
    lasting: bool


class Left(Record):
    waiting: list[Waiting]
    running: list[str]
    # The lane and member of each polled job that waits for a worker to resume it.
    unheld: list[tuple[str, int]]


def queued_lanes() -> Query[dict[str, bool]]:
    """Each lane that has a job, and whether one of them is overdue."""
    sql = """SELECT coalesce(json_object_agg(lane, expires_at <= now()), '{}')::text
             FROM orchestrator.queued_lanes()"""
    return Query(sql, first_json)


def jobs_left() -> Query[Left]:
    sql = """
        SELECT json_build_object(
            'waiting', orchestrator.lanes_left(),
            'running', ARRAY(SELECT DISTINCT lane FROM orchestrator.leases WHERE token IS NOT NULL),
            'unheld', ARRAY(SELECT DISTINCT jsonb_build_array(lane, member)
                            FROM orchestrator.leases WHERE token IS NULL))::text"""
    return Query(sql, lambda rows: Left.model_validate_json(rows[0]))


def stop_overdue() -> Query[int]:
    return Query("SELECT orchestrator.stop_overdue()", first)


def fail_overdue(lane: str, message: str) -> Query[int]:
    """`message` is what its members say. A job that is held for a reason of its own gets that."""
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
        DELETE FROM orchestrator.hangups WHERE expires_at < now();
        DELETE FROM orchestrator.logins WHERE expires_at < now();
        DELETE FROM orchestrator.unanswered WHERE since < now() - interval '1 day';
        SELECT orchestrator.forget_replaced_keys()"""
    return Query(sql, nothing)


def forget_empty_lanes() -> Query[None]:
    return Query("SELECT orchestrator.forget_empty_lanes()", nothing)


def fold_depths() -> Query[None]:
    return Query("SELECT orchestrator.fold_depths()", nothing)


def count_minutes() -> Query[None]:
    return Query("SELECT orchestrator.count_minutes()", nothing)


def vacuum() -> Query[None]:
    names = ("queue", "leases", "lines", "depths", "deliveries")
    tables = ", ".join(f"orchestrator.{name}" for name in names)
    return Query(f"VACUUM (SKIP_LOCKED) {tables}", nothing, in_transaction=False)
