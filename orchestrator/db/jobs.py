"""What a client asks about jobs."""

from collections.abc import Collection
from typing import Any

from orchestrator.db.query import Query, all_of, first, first_json
from orchestrator.domain.generation import Generation, Record, Status
from orchestrator.routing.snapshot import Snapshot

# Each status has an index of its own, so that no listing searches through the others.
SOURCES = {
    "queued": "queue WHERE true",
    "running": "leases WHERE true",
    "succeeded": "generations WHERE finished_at IS NOT NULL AND final_status = 'succeeded'",
    "failed": "generations WHERE finished_at IS NOT NULL AND final_status = 'failed'",
    "cancelled": "generations WHERE finished_at IS NOT NULL AND final_status = 'cancelled'",
}


class Holdup(Record):
    """What holds a job back, other than its members."""

    reason: str
    lasting: bool  # Only a person, or a new day, can end it.


class Place(Record):
    """Where a queued job stands. Its `lane` marks the members that it cannot pay for."""

    lane: str
    snapshot: Snapshot
    holdup: Holdup | None


def enqueue_many(requests: str, *, dry_run: bool = False) -> Query[Any]:
    # Text both ways and CAST, not ::, so that any driver on the caller's side can run it.
    sql = f"""SELECT CAST(orchestrator.enqueue_many(CAST(CAST(%(requests)s AS text) AS json),
                                                    {dry_run}) AS text)"""
    return Query(sql, first_json, {"requests": requests}, prepare=True)


def estimate(requests: str) -> Query[Any]:
    sql = "SELECT orchestrator.estimate(%(requests)s::json)::text"
    return Query(sql, first_json, {"requests": requests})


def get(ids: Collection[str], owner: str | None) -> Query[list[Generation]]:
    sql = "SELECT orchestrator.describe(id, %(owner)s)::text FROM unnest(%(ids)s::uuid[]) id"
    return Query(sql, _generations, {"ids": id_array(ids), "owner": owner}, prepare=True)


def by_keys(owners: list[str], keys: list[str]) -> Query[list[Generation]]:
    sql = """SELECT orchestrator.describe(id)::text
             FROM unnest(%(owners)s::text[], %(keys)s::text[]) wanted (owner, key), LATERAL (
                 SELECT id FROM orchestrator.generations
                 WHERE owner = wanted.owner AND key = wanted.key LIMIT 1) job"""
    return Query(sql, _generations, {"owners": owners, "keys": keys})


def unfinished(ids: Collection[str], owner: str | None) -> Query[set[str]]:
    sql = """SELECT id::text FROM orchestrator.generations
             WHERE id = ANY (%(ids)s::uuid[]) AND final_status IS NULL
               AND owner = coalesce(%(owner)s, owner)"""
    return Query(sql, set, {"ids": id_array(ids), "owner": owner})


def await_job(job_id: str, owner: str | None, channel: str) -> Query[set[str]]:
    """As `unfinished`. The job is also sent on that channel when it ends, if it is small."""
    sql = "SELECT orchestrator.await_job(%(id)s, %(owner)s, %(channel)s)"
    params = {"id": job_id, "owner": owner, "channel": channel}
    return Query(sql, lambda rows: {job_id} if rows[0] else set(), params, prepare=True)


def newest(
    status: Status | None, owner: str | None, before: str | None, limit: int
) -> Query[list[Generation]]:
    sql = f"SELECT orchestrator.describe(id)::text FROM ({_newest_ids(status, owner, before)}) page"
    return Query(sql, _generations, {"owner": owner, "before": before, "limit": limit})


def page(
    status: Status | None, owner: str | None, before: str | None, limit: int, most_bytes: int
) -> Query[tuple[list[Generation], bool]]:
    """As `newest`, but it ends with the job that passes `most_bytes`. Says if there are more."""
    sql = f"""
        SELECT CASE WHEN row_number() OVER so_far < %(limit)s
                     AND sum(octet_length(job)) OVER so_far - octet_length(job) < %(most)s
                    THEN job END
        FROM (SELECT id, orchestrator.describe(id)::text AS job
              FROM ({_newest_ids(status, owner, before)}) page OFFSET 0) described
        WINDOW so_far AS (ORDER BY id DESC ROWS UNBOUNDED PRECEDING)"""
    params = {"owner": owner, "before": before, "limit": limit + 1, "most": most_bytes}
    return Query(sql, lambda rows: (_generations(rows), None in rows), params)


def count_of(owner: str) -> Query[int]:
    counts = (
        f"(SELECT count(*) FROM orchestrator.{source} AND owner = %(owner)s)"
        for source in SOURCES.values()
    )
    return Query(f"SELECT {' + '.join(counts)}", first, {"owner": owner})


def cancel(job_id: str, owner: str | None) -> Query[list[Generation]]:
    sql = "SELECT orchestrator.cancel(%(id)s, %(owner)s)::text"
    return Query(sql, _generations, {"id": job_id, "owner": owner})


def place(job_id: str) -> Query[Place | None]:
    def read(rows: list[str | None]) -> Place | None:
        return Place.model_validate_json(rows[0]) if rows[0] else None

    return Query("SELECT orchestrator.place_of(%(id)s)::text", read, {"id": job_id})


def place_in_line(job_id: str) -> Query[int | None]:
    return Query("SELECT orchestrator.place_in_line(%(id)s)", first, {"id": job_id})


def id_array(ids: Collection[str]) -> str:
    """An array literal of UUIDs, many times quicker than psycopg's walk over a long list."""
    return "{" + ",".join(ids) + "}"


def _newest_ids(status: Status | None, owner: str | None, before: str | None) -> str:
    where = all_of({"owner = %(owner)s": owner, "id < %(before)s::uuid": before})
    sources = SOURCES.values() if owner else ["generations WHERE true"]
    pages = (
        f"(SELECT id FROM orchestrator.{source} AND {where} ORDER BY id DESC LIMIT %(limit)s)"
        for source in ([SOURCES[status]] if status else sources)
    )
    return f"SELECT id FROM ({' UNION ALL '.join(pages)}) pages ORDER BY id DESC LIMIT %(limit)s"


def _generations(documents: list[str | None]) -> list[Generation]:
    return [Generation.model_validate_json(document) for document in documents if document]
