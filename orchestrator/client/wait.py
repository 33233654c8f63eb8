"""Waits for a set of jobs. Its user only supplies the sleeping, blocking or not."""

import time
from collections import deque
from collections.abc import Callable, Iterable
from typing import Protocol, Self, TypeVar

from orchestrator.client.backend import Backend
from orchestrator.client.listener import Heard
from orchestrator.db import jobs
from orchestrator.domain.errors import DatabaseError, NotFound, WaitTimeout
from orchestrator.domain.event import News
from orchestrator.domain.generation import Generation
from orchestrator.domain.ids import JobId, checked_id

# The safety net, for notifications that are lost.
POLL_EVERY = 2.0
PAGE = 500


T = TypeVar("T")
Wake = Callable[[], object]
Jobs = Iterable[JobId | Generation]


def checked_ids(wanted: Jobs) -> list[str]:
    if isinstance(wanted, JobId | Generation):
        raise TypeError("expected several jobs or ids; for one, use `wait`")
    return [job.id if isinstance(job, Generation) else checked_id(job) for job in wanted]


class Waiter(Protocol[T]):
    """While something is `pending`: `collect`, then sleep for `pause` or until woken."""

    @property
    def pending(self) -> set[str]: ...
    def collect(self) -> list[T]: ...
    def pause(self) -> float: ...
    def __enter__(self) -> Self: ...
    def __exit__(self, *error: object) -> None: ...


class Wait:
    def __init__(
        self,
        backend: Backend,
        ids: Jobs,
        owner: str | None,
        timeout: float | None,
        wake: Wake,
    ) -> None:
        self.pending = set(checked_ids(ids))
        self._all = frozenset(self.pending)
        self._backend = backend
        self._listener = backend.listener
        self._owner = owner
        self._timeout = timeout
        self._deadline = float("inf") if timeout is None else time.monotonic() + timeout
        self._wake = wake
        self._ended: deque[str] = deque()
        self._sent: dict[str, Generation] = {}
        self._poll_at = 0.0
        self._has_connected = False

    def __enter__(self) -> Self:
        self._listener.subscribe(self._all, self._notify)
        return self

    def __exit__(self, *error: object) -> None:
        self._listener.unsubscribe(self._all, self._notify)

    def collect(self) -> list[Generation]:
        """The jobs that have finished since the last call."""
        try:
            if time.monotonic() >= min(self._poll_at, self._deadline):
                self._poll()
            return self._fetch_ended()
        except DatabaseError:
            if not self._has_connected:
                raise
            return []  # The jobs outlast a restart of the database, and so does the wait.

    def pause(self) -> float:
        """How long to sleep unless woken. Raises `WaitTimeout` when the time is up."""
        now = time.monotonic()
        if self._ended:
            return 0
        if now >= self._deadline:
            what = (
                f"job {min(self.pending)}" if len(self._all) == 1 else f"{len(self.pending)} jobs"
            )
            raise WaitTimeout(f"{what} did not finish within {self._timeout:g} s")
        return max(0, min(self._poll_at, self._deadline) - now)

    def _notify(self, heard: Heard) -> None:
        if isinstance(heard, News):
            return
        if heard is None:
            self._poll_at = 0.0
        elif isinstance(heard, Generation):
            # It may have been sent for another wait, with another scope.
            if self._owner in (None, heard.owner):
                self._sent[heard.id] = heard
            return  # Its id comes next.
        else:
            self._ended.append(heard)
        self._wake()

    def _poll(self) -> None:
        # A larger set costs more to ask about, and is asked about less often.
        self._poll_at = time.monotonic() + POLL_EVERY + len(self.pending) / 5000
        query = jobs.unfinished(self.pending, self._owner)
        if len(self.pending) == 1 and not self._has_connected:
            query = jobs.await_job(min(self.pending), self._owner, self._listener.jobs_channel)
        unfinished = self._backend.run(query)
        self._has_connected = True
        self._ended.extend(sorted(self.pending - unfinished))

    def _fetch_ended(self) -> list[Generation]:
        page = {self._ended.popleft() for _ in range(min(len(self._ended), PAGE))} & self.pending
        if not page:
            return []
        if page <= self._sent.keys():
            found = [self._sent.pop(job_id) for job_id in page]
        else:
            found = self._backend.run(jobs.get(sorted(page), self._owner))
        for missing in page - {job.id for job in found}:
            raise NotFound(
                f"there is no job {missing}; has its transaction been committed, or was it erased?"
            )
        finished = [job for job in found if job.finished]
        self.pending -= {job.id for job in finished}
        return finished
