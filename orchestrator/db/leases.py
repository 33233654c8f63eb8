"""What a worker writes for jobs. The functions are in migrations/sql."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import timedelta

from pydantic import ConfigDict, TypeAdapter

from orchestrator.db.connection import DataRefused
from orchestrator.db.jobs import id_array
from orchestrator.db.query import Query, dump, first, first_json
from orchestrator.domain.generation import Record
from orchestrator.domain.lease import HandedBack, Lease, Settlement
from orchestrator.routing.fleet import Advert
from orchestrator.routing.selection import Offer

_SETTLEMENTS = TypeAdapter(list[Settlement], config=ConfigDict(defer_build=True))


@dataclass(frozen=True)
class Claim:
    worker: str
    token: str
    period: timedelta
    slots: int
    offers: Mapping[str, list[Offer]]
    only_job: str | None
    # The last claim with this token got no answer, and may have committed.
    repeated: bool
    # The polled providers whose jobs it can resume.
    polls: Advert | None = None
    # How many jobs it can take for a provider, where that is less than `slots`.
    rooms: Mapping[str, int] = field(default_factory=dict)


class Claimed(Record):
    leases: list[Lease]
    # The jobs' requests by id, where they are few and small.
    work: dict[str, str] | None
    lanes: list[str]
    any_left: bool
    # Whether a job that is set aside may be free to run within a second.
    due_soon: bool
    again: bool


class Taken(Record):
    leases: list[Lease]
    # The database's own timestamps, to hand back with the next call.
    at: str
    back_since: str


def claim(request: Claim) -> Query[Claimed]:
    sql = """SELECT orchestrator.claim(%(worker)s, %(token)s, %(period)s, %(slots)s, %(offers)s,
                                       %(only_job)s, %(repeated)s, %(polls)s, %(rooms)s)::text"""
    polls = request.polls and dump(request.polls)
    params = vars(request) | {
        "offers": dump(request.offers),
        "polls": polls,
        "rooms": dump(request.rooms),
    }
    return Query(sql, lambda rows: Claimed.model_validate_json(rows[0]), params, prepare=True)


def load_work(ids: Collection[str], token: str) -> Query[dict[str, str]]:
    """Each held job's request, where the claim's answer had no room for them."""
    sql = "SELECT orchestrator.load_work(%(ids)s, %(token)s)"
    params = {"ids": id_array(ids), "token": token}
    return Query(sql, lambda rows: {row[:36]: row[36:] for row in rows}, params)


def settle(settlements: list[Settlement]) -> Query[list[int]]:
    """Gives the indexes of the settlements that can never take effect."""
    try:
        encoded = _SETTLEMENTS.dump_json(settlements, exclude_none=True).decode()
    except ValueError as error:
        raise DataRefused(f"a value cannot be written as JSON: {error}") from error
    return Query(
        "SELECT orchestrator.settle(%(all)s)::text", first_json, {"all": encoded}, prepare=True
    )


def renew(leases: Sequence[Lease]) -> Query[list[int]]:
    """Gives the indexes of the leases that are lost."""
    return Query("SELECT orchestrator.renew(%(ids)s, %(tokens)s)::text", first_json, _held(leases))


def hand_back(jobs: Sequence[HandedBack]) -> Query[list[int]]:
    """Leave polled jobs for other workers. Gives the indexes of the leases that were not held."""
    sql = "SELECT orchestrator.hand_back(%(ids)s, %(tokens)s, %(useless_keys)s::text[])::text"
    useless_keys = [job.useless_key for job in jobs]
    return Query(
        sql, first_json, {**_held([job.lease for job in jobs]), "useless_keys": useless_keys}
    )


def hung_up(job_ids: Sequence[str]) -> Query[list[int]]:
    """Free the slots that the calls of these stopped jobs have kept."""
    sql = "DELETE FROM orchestrator.hangups WHERE generation_id = ANY (%(ids)s::uuid[])"
    return Query(sql, lambda _: [], {"ids": id_array(job_ids)})


def book_call(provider: str) -> Query[float]:
    """Gives the seconds until the provider's requests_per_minute allows one more call."""
    return Query("SELECT orchestrator.book_call(%(provider)s)", first, {"provider": provider})


def take_expired(
    token: str, period: timedelta, held: Collection[str], last: Taken | None, reconnected: bool
) -> Query[Taken]:
    sql = """SELECT orchestrator.take_expired(%(token)s, %(period)s, %(held)s, %(last_call)s,
                 CASE WHEN %(reconnected)s THEN now() ELSE %(back_since)s END)::text"""
    params = {
        "token": token,
        "period": period,
        "held": id_array(held),
        "last_call": last and last.at,
        "back_since": last and last.back_since,
        "reconnected": reconnected,
    }
    return Query(sql, lambda rows: Taken.model_validate_json(rows[0]), params)


def _held(leases: Sequence[Lease]) -> dict[str, str]:
    return {
        "ids": id_array([lease.id for lease in leases]),
        "tokens": id_array([lease.token for lease in leases]),
    }
