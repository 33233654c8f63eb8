"""Jobs that run on dial-out workers."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from datetime import timedelta

from orchestrator.db.query import Query, dump, first_json
from orchestrator.domain.generation import Record
from orchestrator.domain.lease import Lease


@dataclass(frozen=True, slots=True)
class Assignment:
    id: str
    token: str
    attempt: int
    peer: str
    name: str
    task: str


class Taken(Record):
    lease: Lease
    task: str
    age: float


class Standing(Record):
    # Of the keys that were asked about.
    valid_keys: set[str]
    # The providers that have a peer in good standing at another server.
    served_elsewhere: set[str]


def assign(assignments: Sequence[Assignment]) -> Query[list[int]]:
    """Gives the indexes of those whose leases are lost."""
    sql = "SELECT orchestrator.assign_to_peers(%(all)s)::text"
    return Query(sql, first_json, {"all": dump(assignments)}, prepare=True)


def take_over(peer: str, provider: str, token: str, period: timedelta) -> Query[list[Taken] | None]:
    """None where it must be asked again."""

    def read(rows: list[str | None]) -> list[Taken] | None:
        return list(map(Taken.model_validate, first_json(rows))) if rows[0] else None

    sql = "SELECT orchestrator.take_over_peer(%(peer)s, %(provider)s, %(token)s, %(period)s)::text"
    return Query(sql, read, {"peer": peer, "provider": provider, "token": token, "period": period})


def standing(key_ids: Collection[str], worker: str) -> Query[Standing]:
    sql = """
        SELECT json_build_object(
            'valid_keys', ARRAY(SELECT id FROM orchestrator.api_keys
                                WHERE id = ANY (%(ids)s) AND revoked_at IS NULL),
            'served_elsewhere', ARRAY(
                SELECT DISTINCT peer ->> 'provider'
                FROM orchestrator.workers, jsonb_array_elements(peers) peer
                WHERE name <> %(worker)s AND NOT stopped AND seen_at > now() - interval '15 s'
                  AND peer ->> 'state' IN ('idle', 'working')))::text"""
    params = {"ids": list(key_ids), "worker": worker}
    return Query(sql, lambda rows: Standing.model_validate_json(rows[0]), params)
