"""Jobs for the dashboard's lists, which never read a whole prompt."""

from dataclasses import asdict, dataclass
from datetime import datetime

from orchestrator.db.jobs import SOURCES
from orchestrator.db.query import Query, all_of
from orchestrator.domain.generation import Generation, MediaKind, Record, Status

EXCERPT = 240
# No job is newer than its route's latest end, so a route that is out of use is found at once.
_ENDED_ON_ROUTE = """
    route = %(route)s AND id < (
        SELECT orchestrator.first_id_at(max(finished_at) + interval '1 min')
        FROM orchestrator.generations WHERE route = %(route)s AND finished_at IS NOT NULL)"""


class Card(Record):
    id: str
    status: Status
    route: str
    owner: str
    created_at: datetime
    prompt: str
    error_code: str | None
    outputs: int
    # Of its first output.
    kind: MediaKind | None
    text: str | None


@dataclass(frozen=True)
class Filter:
    status: Status | None = None
    route: str | None = None
    owner: str | None = None
    before: str | None = None


def lanes_of(route: str) -> Query[list[str]]:
    sql = """
        SELECT lane FROM (SELECT lane COLLATE "C" FROM orchestrator.queued_lanes()
                          UNION SELECT lane FROM orchestrator.leases) live
        JOIN orchestrator.snapshots ON id = split_part(lane, ':', 1)::integer
        WHERE spec ->> 'route' = %(route)s"""
    return Query(sql, list, {"route": route})


def cards(wanted: Filter, lanes: list[str], limit: int) -> Query[list[Card]]:
    """The newest first. Live jobs know their route only by its `lanes`."""
    statuses = [wanted.status] if wanted.status else list(SOURCES)
    pages = " UNION ".join(_page(status, wanted) for status in statuses)
    sql = f"""
        SELECT to_json(card)::text FROM (
            SELECT j.id, status, route, owner, created_at, substr(prompt, 1, {EXCERPT}) AS prompt,
                   error ->> 'code' AS error_code, jsonb_array_length(outputs) AS outputs,
                   outputs #>> '{{0,kind}}' AS kind,
                   substr(outputs #>> '{{0,text}}', 1, {EXCERPT}) AS text
            FROM (SELECT id FROM ({pages}) pages ORDER BY id DESC LIMIT %(limit)s) page
            JOIN orchestrator.jobs j USING (id) ORDER BY id DESC) card"""
    params = asdict(wanted) | {"lanes": lanes, "limit": limit}
    return Query(sql, lambda rows: list(map(Card.model_validate_json, rows)), params)


def outputs_only(job_id: str) -> Query[list[Generation]]:
    """The job without its request or attempts, which a page of thumbnails would read many times."""
    sql = """
        SELECT to_json(job)::text FROM (
            SELECT id, status, route, owner, created_at, finished_at, outputs, '' AS prompt,
                   '{}'::json AS params, '{}'::json AS metadata, '[]'::json AS inputs,
                   '[]'::json AS warnings, '[]'::json AS attempts
            FROM orchestrator.jobs WHERE id = %(id)s) job"""
    return Query(sql, lambda rows: list(map(Generation.model_validate_json, rows)), {"id": job_id})


def _page(status: str, wanted: Filter) -> str:
    on_route = "lane = ANY (%(lanes)s)" if status in ("queued", "running") else _ENDED_ON_ROUTE
    where = all_of(
        {
            on_route: wanted.route,
            "owner = %(owner)s": wanted.owner,
            "id < %(before)s::uuid": wanted.before,
        }
    )
    return f"""(SELECT id FROM orchestrator.{SOURCES[status]} AND {where}
                ORDER BY id DESC LIMIT %(limit)s)"""
