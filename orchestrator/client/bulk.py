"""Cancels and retries by filter. Jobs that are enqueued meanwhile are left alone."""

from collections.abc import Callable, Iterable, Iterator
from datetime import timedelta
from functools import partial
from typing import Any, get_args
from uuid import UUID

from orchestrator.client.backend import Backend
from orchestrator.client.enqueue import Enqueue
from orchestrator.db import fleet, jobs, selected
from orchestrator.db.query import Query
from orchestrator.db.selected import Filter
from orchestrator.domain.accounts import Retried
from orchestrator.domain.errors import InvalidRequest, Refused, unknown_name
from orchestrator.domain.failure import JOB_CODES, Code
from orchestrator.domain.generation import Generation
from orchestrator.domain.ids import ANY_OWNER, UNSET, Scope, Unset, scope
from orchestrator.domain.times import LONGEST, Moment, checked_moment
from orchestrator.storage import keys
from orchestrator.storage.store import ObjectMissing

CODES = (*get_args(Code), *JOB_CODES)
RETRIABLE = ("failed", "cancelled")


def checked_filter(
    backend: Backend,
    route: str | Unset,
    owner: Scope,
    error_code: str | Unset,
    since: Moment | Unset,
) -> Filter:
    """None is refused, as it is for an owner: a missing value must not widen the selection."""
    if route is UNSET and owner is ANY_OWNER and error_code is UNSET and since is UNSET:
        raise InvalidRequest("name a route, an owner, an error code or a time")
    if route is not UNSET and route not in (known := backend.run(fleet.route_names())):
        raise InvalidRequest(unknown_name("route", str(route), known))
    if error_code is not UNSET and error_code not in CODES:
        raise InvalidRequest(unknown_name("error code", str(error_code), CODES))
    moment = None if since is UNSET else checked_moment("since", since)
    if isinstance(moment, timedelta) and not timedelta(0) <= moment <= LONGEST:
        raise InvalidRequest("since must be from 0 to 100 years ago")
    return Filter(
        None if route is UNSET else route,
        scope(owner),
        None if error_code is UNSET else error_code,
        moment,
    )


def cancel(backend: Backend, wanted: Filter, *, dry_run: bool) -> int:
    count = 0
    for page in _pages(backend, partial(selected.unfinished, wanted)):
        left = [] if dry_run else backend.run(selected.cancel_unlocked(page))
        late = [job for job_id in left for job in backend.run(jobs.cancel(job_id, None))]
        count += len(page) - len(left) + sum(job.status == "cancelled" for job in late)
    return count


def retry(backend: Backend, wanted: Filter, status: str, *, dry_run: bool) -> Retried:
    if status not in RETRIABLE:
        raise InvalidRequest(f"only failed or cancelled jobs can be retried, not {status!r}")
    result = Retried(jobs={}, refused={})
    for page in _pages(backend, partial(selected.not_retried, wanted, status)):
        if dry_run:
            result.jobs.update(dict.fromkeys(page))
            continue
        retry_each(backend, backend.run(jobs.get(page, None)), result)
    return result


def retry_each(backend: Backend, old: list[Generation], result: Retried) -> None:
    # One at a time where there are images, which pass through memory.
    _retry_together(backend, [job for job in old if not job.inputs], result)
    for job in (job for job in old if job.inputs):
        try:
            _retry_together(backend, [job], result)
        except ObjectMissing as missing:
            result.refused[job.id] = str(missing)


def retries_of(backend: Backend, old: Iterable[Generation]) -> dict[str, Generation]:
    """By the id of each job that has been retried, the job that this made."""
    ended = {_retry_key(job): job for job in old if job.status in RETRIABLE}
    query = jobs.by_keys([job.owner for job in ended.values()], list(ended))
    return {ended[str(job.key)].id: job for job in backend.run(query)} if ended else {}


def _retry_key(old: Generation) -> str:
    return f"retry:{old.id}"


def request_to_retry(backend: Backend, old: Generation) -> dict[str, Any]:
    inputs = [
        backend.store.get(keys.input_key(old.owner, old.id, number, info.mime_type))
        for number, info in enumerate(old.inputs, 1)
    ]
    same = ("prompt", "route", "owner", "priority", "params", "metadata", "start_at")
    return {name: getattr(old, name) for name in same} | {
        "key": _retry_key(old),
        "inputs": inputs,
        "mask": backend.store.get(keys.mask_key(old.owner, old.id)) if old.mask else None,
    }


def _retry_together(backend: Backend, old: list[Generation], result: Retried) -> None:
    """An enqueue is all or none, so it is made again without those that were refused."""
    requests = {job.id: request_to_retry(backend, job) for job in old}
    while requests:
        try:
            new = Enqueue(backend, requests.values()).send()
        except Refused as refusal:
            if not refusal.problems:
                raise
            ids = list(requests)
            for index, why in refusal.problems.items():
                result.refused[ids[index]] = why
                del requests[ids[index]]
        else:
            result.jobs.update(zip(requests, (job.id for job in new), strict=True))
            return


def _pages(backend: Backend, query: Callable[[str, str], Query[list[str]]]) -> Iterator[list[str]]:
    after, before = str(UUID(int=0)), backend.run(selected.next_id())
    while page := backend.run(query(after, before)):
        yield page
        after = page[-1]
