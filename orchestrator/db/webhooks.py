"""Webhooks and their outbox."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any, Literal

from orchestrator.db.query import Query, dump, first, first_json, nothing
from orchestrator.domain.generation import Record


@dataclass(frozen=True, slots=True)
class Result:
    job: str
    token: str
    outcome: Literal["delivered", "failed", "handed_back"]
    error: str | None = None
    # The request never left, so the job cannot be the cause.
    unreachable: bool = False
    # The seconds that the receiver asked for.
    wait: float | None = None


class Taken(Record):
    jobs: list[str]
    down: bool


class State(Record):
    name: str
    secret_env: str
    pending: int
    given_up: int
    oldest_pending_at: datetime | None
    # Whether a worker that has its secret is running.
    served: bool
    # Whether its latest try failed, and whether so many did that it now gets only probes.
    failing: bool
    down: bool
    last_error: str | None
    last_error_at: datetime | None


def entries() -> Query[dict[str, dict[str, Any]]]:
    sql = "SELECT coalesce(json_object_agg(name, config), '{}')::text FROM orchestrator.webhooks"
    return Query(sql, first_json)


def exchange(
    name: str, entry: object, results: Sequence[Result], token: str, most: int
) -> Query[Taken]:
    """Record results, and lease up to `most` deliveries under `token`."""
    sql = """SELECT orchestrator.exchange_deliveries(
                 %(name)s, %(entry)s, %(results)s, %(token)s, %(most)s)::text"""
    params = {
        "name": name,
        "entry": dump(entry),
        "results": dump(results),
        "token": token,
        "most": most,
    }
    return Query(sql, lambda rows: Taken.model_validate_json(rows[0]), params, prepare=True)


def retry(name: str) -> Query[int | None]:
    """Gives how many are due again, or None where there is no such webhook."""
    return Query("SELECT orchestrator.retry_deliveries(%(name)s)", first, {"name": name})


def tidy() -> Query[None]:
    return Query("SELECT orchestrator.tidy_deliveries()", nothing)


def states() -> Query[list[State]]:
    sql = """
        SELECT to_json(state)::text FROM (
            SELECT name, config ->> 'secret_env' AS secret_env, pending, oldest_pending_at,
                   (SELECT count(*) FROM orchestrator.deliveries
                    WHERE webhook = name AND given_up_at IS NOT NULL) AS given_up,
                   orchestrator.is_served(w) AS served, failures > 0 AS failing,
                   probe_at IS NOT NULL AS down, error AS last_error, failed_at AS last_error_at
            FROM orchestrator.webhooks w, LATERAL (
                SELECT count(*) AS pending, min(since) AS oldest_pending_at
                FROM orchestrator.deliveries WHERE webhook = name AND given_up_at IS NULL) backlog
            ORDER BY name) state"""
    return Query(sql, lambda rows: list(map(State.model_validate_json, rows)))
