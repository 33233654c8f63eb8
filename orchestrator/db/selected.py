"""The jobs that an operator's filter selects, a page at a time."""

from dataclasses import dataclass
from datetime import datetime, timedelta

from orchestrator.db.jobs import id_array
from orchestrator.db.query import Query, all_of, first, first_json

PAGE = 1000
_LAST_CODE = """(SELECT error ->> 'code' FROM orchestrator.calls
                 WHERE generation_id = g.id ORDER BY number DESC LIMIT 1)"""
# A lane starts with its snapshot's id, which spares a look at every other route's jobs.
_ON_ROUTE = {
    "g": "g.route = %(route)s",
    "live": """split_part(live.lane, ':', 1) = ANY (ARRAY(
        SELECT id::text FROM orchestrator.snapshots WHERE spec ->> 'route' = %(route)s))""",
}


@dataclass(frozen=True)
class Filter:
    route: str | None
    owner: str | None
    error_code: str | None
    since: datetime | timedelta | None


def next_id() -> Query[str]:
    """Every job so far has a lesser id."""
    return Query("SELECT orchestrator.new_id()::text", first)


def unfinished(wanted: Filter, after: str, before: str) -> Query[list[str]]:
    """The oldest first. `since` is when they were enqueued."""
    pages = (
        f"""(SELECT live.id FROM orchestrator.{table} live,
                  LATERAL (SELECT * FROM orchestrator.generations WHERE id = live.id LIMIT 1) g
             WHERE {_conditions(wanted, "live", "created_at")} ORDER BY live.id LIMIT {PAGE})"""
        for table in ("queue", "leases")
    )
    sql = f"SELECT id::text FROM ({' UNION ALL '.join(pages)}) page ORDER BY page.id LIMIT {PAGE}"
    return Query(sql, list, vars(wanted) | {"after": after, "before": before})


def not_retried(wanted: Filter, status: str, after: str, before: str) -> Query[list[str]]:
    """The oldest first. `since` is when they ended."""
    sql = f"""
        SELECT id::text FROM orchestrator.generations g
        WHERE finished_at IS NOT NULL AND final_status = %(status)s
          AND {_conditions(wanted, "g", "finished_at")}
          AND (SELECT true FROM orchestrator.generations
               WHERE owner = g.owner AND key = 'retry:' || g.id) IS NULL
        ORDER BY g.id LIMIT {PAGE}"""
    return Query(sql, list, vars(wanted) | {"status": status, "after": after, "before": before})


def cancel_unlocked(ids: list[str]) -> Query[list[str]]:
    """Gives the ids that it had to leave."""
    sql = "SELECT orchestrator.cancel_unlocked(%(ids)s)::text"
    return Query(sql, first_json, {"ids": id_array(ids)})


def _conditions(wanted: Filter, table: str, moment: str) -> str:
    since = "now() - %(since)s" if isinstance(wanted.since, timedelta) else "%(since)s"
    return all_of(
        {
            f"{table}.id > %(after)s::uuid AND {table}.id < %(before)s::uuid": True,
            f"{table}.owner = %(owner)s": wanted.owner,
            _ON_ROUTE[table]: wanted.route,
            f"%(error_code)s IN (g.error ->> 'code', {_LAST_CODE})": wanted.error_code,
            f"g.{moment} >= {since}": wanted.since is not None,
        }
    )
