"""Whether a database was restored from a dump, and what it is to be from now on."""

from typing import Literal

from orchestrator.db.query import Query, first, nothing
from orchestrator.domain.generation import Record

Role = Literal["original", "copy"]
UNDECIDED = (
    "this database was restored from a dump, and deletes no objects until it knows whether "
    "the original still needs them; run `orchestrator restored`"
)


class State(Record):
    # None where it was restored, and has not been told which it is.
    role: Role | None
    storage_url: str | None
    unfinished: int
    deliveries: int
    has_workers: bool


def is_restored() -> Query[bool]:
    return Query("SELECT orchestrator.is_restored()", first)


def state() -> Query[State]:
    # A snapshot has the original's workers, but they were last seen before its server started.
    sql = """
        SELECT json_build_object(
            'role', CASE WHEN orchestrator.is_restored() THEN NULL
                         WHEN i.copied_at IS NULL THEN 'original' ELSE 'copy' END,
            'storage_url', i.storage_url,
            'unfinished', (SELECT count(*) FROM orchestrator.queue)
                        + (SELECT count(*) FROM orchestrator.leases),
            'deliveries', (SELECT count(*) FROM orchestrator.deliveries WHERE given_up_at IS NULL),
            'has_workers', EXISTS (
                SELECT FROM orchestrator.workers WHERE NOT stopped
                AND seen_at > greatest(now() - interval '1 min', pg_postmaster_start_time())))::text
        FROM (SELECT) once LEFT JOIN orchestrator.installation i ON true"""
    return Query(sql, lambda rows: State.model_validate_json(rows[0]))


def become(role: Role, storage_url: str) -> Query[None]:
    function = "become_copy" if role == "copy" else "become_original"
    return Query(f"SELECT orchestrator.{function}(%(url)s)", nothing, {"url": storage_url})
