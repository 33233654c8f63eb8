"""The client."""

import builtins
import os
import threading
from collections.abc import Callable, Iterable, Iterator
from datetime import date
from decimal import Decimal
from functools import partial
from typing import Any, Literal, Self, Unpack, get_args

from orchestrator.client import access, accounts, bulk, erasure, switches
from orchestrator.client.backend import Backend
from orchestrator.client.enqueue import Enqueue
from orchestrator.client.wait import Jobs, T, Wait, Waiter, Wake, checked_ids
from orchestrator.client.watch import Watch
from orchestrator.db import access as api_keys
from orchestrator.db import accounts as ledger
from orchestrator.db import borrowed, fleet, jobs
from orchestrator.domain.access import ApiKey
from orchestrator.domain.accounts import Dimension, Erased, Estimate, Limits, Retried, Usage
from orchestrator.domain.errors import ConfigError, InvalidRequest, unknown_name
from orchestrator.domain.event import Event
from orchestrator.domain.generation import Generation, Output, Status
from orchestrator.domain.ids import (
    ANY_OWNER,
    UNSET,
    JobId,
    Scope,
    Unset,
    checked_id,
    checked_owner,
    not_found,
    scope,
)
from orchestrator.domain.request import JobOptions, JobRequest
from orchestrator.domain.times import Moment
from orchestrator.routing.lane import Lane
from orchestrator.routing.waiting import explain_wait
from orchestrator.settings import Settings

MAX_PAGE = 10_000
MAX_URL_SECONDS = 7 * 24 * 3600  # S3's own limit.


class Client:
    """Enqueues and reads jobs. Make one and share it: it is safe across threads and forks.

    Methods that take `owner` see only that owner's jobs; without it they see everyone's.
    """

    def __init__(
        self,
        database_url: str | None = None,
        storage_url: str | None = None,
        *,
        home: str | os.PathLike[str] | None = None,
    ) -> None:
        self._backend = Backend(Settings.load(database_url, storage_url, home))

    def enqueue(
        self, prompt: str, *, connection: Any = None, **options: Unpack[JobOptions]
    ) -> Generation:
        """Add a job. With `connection`, it commits or rolls back with the caller's transaction."""
        return self.enqueue_many([{"prompt": prompt, **options}], connection=connection)[0]

    def enqueue_many(
        self, requests: Iterable[JobRequest], *, connection: Any = None
    ) -> builtins.list[Generation]:
        """Add all of the jobs or, if any is refused, none. They are returned in the same order."""
        if connection is not None and borrowed.is_async(connection):
            raise TypeError("an async connection needs AsyncClient")
        enqueue = Enqueue(self._backend, requests)
        if connection is None:
            return enqueue.send()
        return enqueue.finish(borrowed.run(connection, enqueue.query()))

    def estimate(self, requests: Iterable[JobRequest]) -> Estimate:
        """Check the requests as `enqueue_many` would, and say what they would cost."""
        return Enqueue(self._backend, requests, dry_run=True).estimate()

    def get(self, job_id: JobId, *, owner: Scope = ANY_OWNER) -> Generation:
        job_id = checked_id(job_id)
        return _only(self._backend.run(jobs.get([job_id], scope(owner))), job_id)

    def list(
        self,
        *,
        owner: Scope = ANY_OWNER,
        status: Status | None = None,
        limit: int = 50,
        before: JobId | None = None,
    ) -> builtins.list[Generation]:
        """The newest jobs first. For the next page, pass the last one's id as `before`."""
        if status is not None and status not in get_args(Status):
            raise InvalidRequest(unknown_name("status", str(status), get_args(Status)))
        if not 1 <= limit <= MAX_PAGE:
            raise InvalidRequest(f"limit must be from 1 to {MAX_PAGE:,}")
        before = None if before is None else checked_id(before)
        return self._backend.run(jobs.newest(status, scope(owner), before, limit))

    def wait(
        self, job_id: JobId, timeout: float | None = None, *, owner: Scope = ANY_OWNER
    ) -> Generation:
        """The finished job, whatever its status. Raises `WaitTimeout`."""
        [job] = self.as_completed([job_id], timeout, owner=owner)
        return job

    def wait_many(
        self, job_ids: Jobs, timeout: float | None = None, *, owner: Scope = ANY_OWNER
    ) -> builtins.list[Generation]:
        """The finished jobs, in the order of their ids. `timeout` is for all of them together."""
        ids = checked_ids(job_ids)
        finished = {job.id: job for job in self.as_completed(ids, timeout, owner=owner)}
        return [finished[job_id] for job_id in ids]

    def as_completed(
        self, job_ids: Jobs, timeout: float | None = None, *, owner: Scope = ANY_OWNER
    ) -> Iterator[Generation]:
        """Yield each job as it finishes. `timeout` is for all of them together."""
        return _sleep_through(partial(Wait, self._backend, job_ids, scope(owner), timeout))

    def events(
        self, job_id: JobId, timeout: float | None = None, *, owner: Scope = ANY_OWNER
    ) -> Iterator[Event]:
        """Yield the job's progress and text as they come, and last the finished job."""
        return _sleep_through(partial(Watch, self._backend, job_id, scope(owner), timeout))

    def waiting_for(self, job_id: JobId, *, owner: Scope = ANY_OWNER) -> str | None:
        """Why a queued job is not running, in words for an operator. None for any other job."""
        place = self._backend.run(jobs.place(self.get(job_id, owner=owner).id))
        if place is None:
            return None
        if place.holdup:
            return place.holdup.reason
        return explain_wait(Lane.parse(place.lane), place.snapshot, self._backend.run(fleet.read()))

    def place_in_line(self, job_id: JobId, *, owner: Scope = ANY_OWNER) -> int | None:
        """Roughly which job of its route it will be to start, from 1. None unless it is due."""
        return self._backend.run(jobs.place_in_line(self.get(job_id, owner=owner).id))

    def cancel(self, job_id: JobId, *, owner: Scope = ANY_OWNER) -> Generation:
        """Cancel the job, unless it has finished. Either way, returns it as it now stands."""
        job_id = checked_id(job_id)
        return _only(self._backend.run(jobs.cancel(job_id, scope(owner))), job_id)

    def retry(self, job_id: JobId, *, owner: Scope = ANY_OWNER) -> Generation:
        """A new job from a failed or cancelled one, on today's route. A repeat returns the same."""
        old = self.get(job_id, owner=owner)
        if old.status not in ("failed", "cancelled"):
            raise InvalidRequest(
                f"only a failed or cancelled job can be retried; it is {old.status}"
            )
        return Enqueue(self._backend, [bulk.request_to_retry(self._backend, old)]).send()[0]

    def cancel_many(
        self,
        *,
        route: str | Unset = UNSET,
        owner: Scope = ANY_OWNER,
        error_code: str | Unset = UNSET,
        since: Moment | Unset = UNSET,
        dry_run: bool = False,
    ) -> int:
        """Cancel the unfinished jobs that match every filter given. Says how many."""
        wanted = bulk.checked_filter(self._backend, route, owner, error_code, since)
        return bulk.cancel(self._backend, wanted, dry_run=dry_run)

    def retry_many(
        self,
        *,
        route: str | Unset = UNSET,
        owner: Scope = ANY_OWNER,
        error_code: str | Unset = UNSET,
        since: Moment | Unset = UNSET,
        status: Literal["failed", "cancelled"] = "failed",
        dry_run: bool = False,
    ) -> Retried:
        """Retry the jobs that match every filter given, and have not been retried before."""
        wanted = bulk.checked_filter(self._backend, route, owner, error_code, since)
        return bulk.retry(self._backend, wanted, status, dry_run=dry_run)

    def erase(
        self,
        job_id: JobId | Unset = UNSET,
        *,
        owner: Scope = ANY_OWNER,
        account: bool = False,
        dry_run: bool = False,
    ) -> Erased:
        """Cancel and delete a job or, with only `owner`, all of theirs.

        Its keys, limits and usage stay, unless it is the whole `account`.
        """
        if account and (job_id is not UNSET or owner is ANY_OWNER):
            raise InvalidRequest("an account is erased by its owner alone, with no job's id")
        if job_id is not UNSET:
            if dry_run:
                self.get(job_id, owner=owner)
                return Erased(jobs=1, objects=0)
            return erasure.erase_job(self._backend, checked_id(job_id), scope(owner))
        if owner is ANY_OWNER:
            raise InvalidRequest("name a job or an owner to erase")
        if dry_run:
            return Erased(jobs=self._backend.run(jobs.count_of(checked_owner(owner))), objects=0)
        erase = erasure.erase_account if account else erasure.erase_owner
        return erase(self._backend, checked_owner(owner))

    def usage(
        self,
        *,
        owner: Scope = ANY_OWNER,
        provider: str | None = None,
        since: date | None = None,
        until: date | None = None,
        by: Iterable[Dimension] = ("day", "owner", "provider"),
        limit: int | None = None,
    ) -> builtins.list[Usage]:
        """Totals from `since` to `until`, both included. The latest and dearest come first."""
        days = accounts.checked_day("since", since), accounts.checked_day("until", until)
        if limit is not None and limit < 1:
            raise InvalidRequest("limit must be 1 or more")
        by = accounts.checked_dimensions(by)
        provider = accounts.checked_provider(self._backend, provider)
        return self._backend.run(ledger.usage(by, scope(owner), provider, *days, limit))

    def limits(self, owner: str) -> Limits:
        return self._backend.run(ledger.limits(checked_owner(owner)))

    def set_limits(
        self,
        owner: str,
        *,
        max_running: float | Unset | None = UNSET,
        max_queued: float | Unset | None = UNSET,
        daily_budget: Decimal | float | str | Unset | None = UNSET,
    ) -> Limits:
        """Override the routes file, past any `apply`. None undoes it; `math.inf` is no limit."""
        given = {"max_running": max_running, "max_queued": max_queued, "daily_budget": daily_budget}
        query = ledger.set_limits(checked_owner(owner), accounts.limit_changes(given))
        if problem := self._backend.run(query):
            raise ConfigError(problem)
        return self.limits(owner)

    def disable_provider(self, name: str) -> None:
        """Start no more attempts there until `enable_provider`, whatever `apply` loads."""
        switches.disable(self._backend, name)

    def enable_provider(self, name: str) -> None:
        switches.enable(self._backend, name)

    def reset_provider(self, name: str) -> None:
        """Close its breakers, and end its pauses."""
        switches.reset(self._backend, name)

    def create_key(
        self,
        *,
        owner: str | Unset = UNSET,
        admin: bool = False,
        worker: str | None = None,
        name: str | None = None,
    ) -> ApiKey:
        """A key for the HTTP service. Its `secret` is not stored, so pass it on now."""
        return access.create(self._backend, owner, admin, worker, name)

    def list_keys(self, *, owner: Scope = ANY_OWNER) -> builtins.list[ApiKey]:
        return self._backend.run(api_keys.listed(scope(owner)))

    def revoke_key(self, id_or_key: str, *, owner: Scope = ANY_OWNER) -> ApiKey:
        return access.revoke(self._backend, id_or_key, scope(owner))

    def read(self, output: Output, *, thumbnail: bool = False) -> bytes:
        """An image's bytes, or a text in UTF-8."""
        if output.text is not None and not thumbnail:
            return output.text.encode()
        return self._backend.store.get(_key(output, thumbnail))

    def url(self, output: Output, *, thumbnail: bool = False, expires: int = 3600) -> str:
        """A link to an image, signed now for `expires` seconds. A directory gives a file: URL."""
        if not 1 <= expires <= MAX_URL_SECONDS:
            raise InvalidRequest(f"expires must be from 1 to {MAX_URL_SECONDS} seconds")
        return self._backend.store.url(_key(output, thumbnail), int(expires))

    def close(self) -> None:
        self._backend.listener.close()
        self._backend.pool.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()


def _sleep_through(start: Callable[[Wake], Waiter[T]]) -> Iterator[T]:
    woken = threading.Event()
    with start(woken.set) as waiter:
        yield from waiter.collect()
        while waiter.pending:
            woken.wait(waiter.pause())
            woken.clear()
            yield from waiter.collect()


def _only(found: list[Generation], job_id: str) -> Generation:
    if not found:
        raise not_found(job_id)
    return found[0]


def _key(output: Output, thumbnail: bool) -> str:
    if not isinstance(output, Output):  # A job has a `key` too, which names no object.
        raise TypeError(f"expected one of a job's outputs, not {type(output).__name__}")
    key = output.thumbnail_key if thumbnail else output.key
    if key is None:
        raise InvalidRequest("a text output is not in the store; use its `text`")
    return key
