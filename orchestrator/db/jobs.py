"""What a client asks about jobs."""

from collections.abc import Collection
from math import ceil
from typing import Any

from orchestrator.db.query import Query, first_json
from orchestrator.domain.generation import Generation, Record, Status
from orchestrator.routing.snapshot import Snapshot


class Place(Record):
    """Where a queued job stands."""

    lane: str
    snapshot: Snapshot
    parked_for: float | None
    owner_at_cap: bool

    def holdup(self) -> str | None:
        """What holds this job back, other than its members."""
        if self.parked_for and self.parked_for > 0:
            return f"it is backing off for {ceil(self.parked_for)} s after a failed attempt"
        return "its owner is at max_running" if self.owner_at_cap else None


def submit(requests: str, *, dry_run: bool = False) -> Query[Any]:
    # Text both ways and CAST, not ::, so that any driver on the caller's side can run it.
    sql = f"""SELECT CAST(orchestrator.submit(CAST(CAST(%(requests)s AS text) AS json), {dry_run})
              AS text)"""
    return Query(sql, first_json, {"requests": requests}, prepare=True)


def get(ids: Collection[str], owner: str | None) -> Query[list[Generation]]:
    sql = "SELECT orchestrator.describe(id, %(owner)s)::text FROM unnest(%(ids)s::uuid[]) id"
    return Query(sql, _generations, {"ids": id_array(ids), "owner": owner}, prepare=True)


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
    # Live jobs come from their own narrow tables, so that history is not searched for them.
    table = {"queued": "queue", "running": "leases"}.get(status or "", "generations")
    filters = {
        "final_status = %(status)s": status and table == "generations",
        "owner = %(owner)s": owner,
        "id < %(before)s::uuid": before,
    }
    where = " AND ".join(condition for condition, used in filters.items() if used) or "true"
    sql = f"""SELECT orchestrator.describe(id)::text FROM (
                  SELECT id FROM orchestrator.{table} WHERE {where} ORDER BY id DESC LIMIT %(limit)s
              ) page"""
    params = {"status": status, "owner": owner, "before": before, "limit": limit}
    return Query(sql, _generations, params)


def cancel(job_id: str, owner: str | None) -> Query[list[Generation]]:
    sql = "SELECT orchestrator.cancel(%(id)s, %(owner)s)::text"
    return Query(sql, _generations, {"id": job_id, "owner": owner})


def place(job_id: str) -> Query[Place | None]:
    sql = """
        SELECT json_build_object(
            'lane', q.lane,
            'snapshot', s.spec,
            'parked_for', extract(epoch FROM q.parked_until - now()),
            'owner_at_cap', (SELECT count(*) >= orchestrator.owner_cap(q.owner)
                             FROM orchestrator.leases l WHERE l.owner = q.owner) IS TRUE)::text
        FROM orchestrator.queue q
        JOIN orchestrator.generations g USING (id)
        JOIN orchestrator.snapshots s ON s.id = g.snapshot_id
        WHERE q.id = %(id)s"""
    return Query(
        sql, lambda rows: Place.model_validate_json(rows[0]) if rows else None, {"id": job_id}
    )


def id_array(ids: Collection[str]) -> str:
    """An array literal of UUIDs, many times quicker than psycopg's walk over a long list."""
    return "{" + ",".join(ids) + "}"


def _generations(documents: list[str | None]) -> list[Generation]:
    return [Generation.model_validate_json(document) for document in documents if document]
