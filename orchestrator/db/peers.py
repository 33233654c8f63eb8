"""Jobs that run on dial-out workers."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from datetime import timedelta

from pydantic import Field

from orchestrator.db.query import Query, dump, first_json
from orchestrator.domain.generation import Record
from orchestrator.domain.lease import Lease


@dataclass(frozen=True, slots=True)
class Assignment:
    id: str
    token: str
    attempt: int
    peer: str
    connection: int
    name: str
    task: str


class Taken(Record):
    lease: Lease
    task: str
    age: float


class Takeover(Record):
    taken: list[Taken] = Field(default=[])
    # A lease is locked, so it must be asked again; or a later connection has the leases.
    again: bool = False
    is_stale: bool = False


class Standing(Record):
    # Of the keys that were asked about.
    valid_keys: set[str]
    # The providers that have a peer that does well at another server.
    served_elsewhere: set[str]


def assign(assignments: Sequence[Assignment]) -> Query[list[int]]:
    """Gives the indexes of those whose leases are lost."""
    sql = "SELECT orchestrator.assign_to_peers(%(all)s)::text"
    return Query(sql, first_json, {"all": dump(assignments)}, prepare=True)


def take_over(
    peer: str, connection: int, provider: str, token: str, period: timedelta
) -> Query[Takeover]:
    sql = """SELECT orchestrator.take_over_peer(
                 %(peer)s, %(connection)s, %(provider)s, %(token)s, %(period)s)::text"""
    params = {"peer": peer, "connection": connection, "provider": provider}
    params |= {"token": token, "period": period}
    return Query(sql, lambda rows: Takeover.model_validate_json(rows[0]), params)


def standing(key_ids: Collection[str], worker: str) -> Query[Standing]:
    sql = """
        SELECT json_build_object(
            'valid_keys', ARRAY(SELECT id FROM orchestrator.api_keys
                                WHERE id = ANY (%(ids)s) AND revoked_at IS NULL),
            'served_elsewhere', ARRAY(
                SELECT DISTINCT peer ->> 'provider'
                FROM orchestrator.workers, jsonb_array_elements(peers) peer
                WHERE name <> %(worker)s AND NOT stopped AND seen_at > now() - interval '15 s'
                  AND (peer -> 'does_well')::boolean))::text"""
    params = {"ids": list(key_ids), "worker": worker}
    return Query(sql, lambda rows: Standing.model_validate_json(rows[0]), params)
