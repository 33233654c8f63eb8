"""One provider in one worker: how many jobs it can take, and which process gets what batch."""

import asyncio
import time
from collections.abc import Callable, Iterable
from math import ceil
from typing import Any

from orchestrator.domain.failure import Failure
from orchestrator.providers.local.backlog import Backlog, Task
from orchestrator.providers.local.crew import Crew
from orchestrator.providers.local.entry import LocalEntry
from orchestrator.providers.local.slot import Slot

TEND_EVERY = 0.1
# The jobs of one claim arrive apart, as their inputs are read, and should still share a batch.
AWAIT_INPUTS = 0.1
# Before a job is claimed to wait behind a slow batch, idle workers get this long to take it.
HEAD_START = 0.05
SLOW_BATCH = 0.25
# Cancels come in bursts, and each would have the next batch sent again.
AFTER_CANCEL = 0.05
# Jobs wait this long for a process to be replaced. Then other workers, or other tiers, get a turn.
AWAIT_RELOAD = 3.0


class Pool:
    def __init__(self, name: str, on_change: Callable[[], object], *, lazy: bool) -> None:
        self.entry: LocalEntry | None = None
        # Jobs that are claimed for it, and have yet to be submitted.
        self.expected: set[object] = set()
        self._backlog = Backlog()
        self.crew = Crew(name, self._backlog, self._crew_changed, lazy=lazy)
        self._on_change = on_change
        self._is_wanted = False
        self._wanted_since: float | None = None
        self._requests_per_job = 1.0
        self._unready_since: float | None = None
        self._cancelled_at = 0.0
        self._is_leaving = False
        self._dispatch_is_due = False
        self._end_of_wait: asyncio.TimerHandle | None = None

    @property
    def is_awaited(self) -> bool:
        return self._wanted_since is not None and not self.crew.problem

    @property
    def most_requests(self) -> int:
        """In all of its processes at once."""
        return self.entry.max_batch * self.crew.range[1] if self.entry else 0

    def room(self) -> int:
        """How many more jobs make one batch, still to start, for each process."""
        since = self._wanted_since
        waited = since is not None and time.monotonic() - since > HEAD_START
        slots = [s for s in self.crew.ready if waited or not s.batches or s.last_took < SLOW_BATCH]
        unstarted = len(self._backlog.tasks) + sum(slot.ahead for slot in slots)
        free = len(slots) * self._backlog.batch_size - unstarted
        return max(ceil(free / self._requests_per_job - 0.01) - len(self.expected), 0)

    def note_demand(self, any_seen: bool, *, any_left: bool) -> None:
        """Whether the last claim saw jobs that this pool could run, and whether it left any."""
        # Even if another member has taken them, or it would never get its share.
        self._is_wanted |= any_seen and not self.crew.slots
        jobs_wait = any_seen and any_left
        self._wanted_since = (self._wanted_since or time.monotonic()) if jobs_wait else None

    def configure(self, entry: LocalEntry | None) -> None:
        """None unloads it."""
        before, self.entry = self.entry, entry
        if entry:
            self._backlog.max_batch = entry.max_batch
        if (before and before.recipe) == (entry and entry.recipe):
            self.crew.adjust(entry)
        else:
            self._backlog.forget_the_model()
            self.crew.replace(entry)
            self._give_back("its provider was changed or disabled")
        self._changed()

    def submit(self, tasks: list[Task]) -> None:
        """The requests of one job."""
        self._requests_per_job += (len(tasks) - self._requests_per_job) / 4
        for task in tasks:
            self._backlog.add(task)
        self._changed()

    def cancel(self, task: Task) -> None:
        task.result.cancel()
        self._cancelled_at = time.monotonic()
        for slot in self.crew.slots:
            slot.cancel(task)
        self._backlog.tasks = [each for each in self._backlog.tasks if each is not task]
        self._changed()

    def withdraw(self, model: str, why: str) -> None:
        """Give back the requests for that member's model that have not started."""
        for slot in self.crew.slots:
            slot.recall()
        self._give_back(why, lambda task: task.request.model == model)
        self._changed()

    def leave(self) -> None:
        """From now on, no job waits for a model to load."""
        self._is_leaving = True
        self._changed()

    def stop_expecting(self, job: object) -> None:
        if job in self.expected:
            self.expected.remove(job)
            self._changed()

    def report(self) -> list[dict[str, Any]]:
        return [slot.report() for slot in self.crew.slots]

    async def tend(self, neighbours: Callable[[], Iterable[Slot]]) -> None:
        """To be called again and again."""
        await self.crew.find_devices()
        is_wanted, self._is_wanted = self._is_wanted, False
        waiting = self._backlog.tasks or self.expected or any(s.ahead for s in self.crew.slots)
        self.crew.tend(has_work=is_wanted or bool(waiting), neighbours=neighbours())
        if self._backlog.tasks:
            self._changed()
        await asyncio.sleep(TEND_EVERY)

    async def close(self) -> None:
        self.configure(None)
        await self.crew.close()

    def _crew_changed(self) -> None:
        self._on_change()  # At once, so that the next claim goes out before results are handled.
        self._changed()

    def _changed(self) -> None:
        """Soon, not now, so that requests which arrive together start together."""
        if not self._dispatch_is_due:
            self._dispatch_is_due = True
            asyncio.get_running_loop().call_soon(self._dispatch)

    def _dispatch(self) -> None:
        self._dispatch_is_due = False
        ready = self.crew.ready
        if ready:
            self._unready_since = None
        else:
            self._stop_waiting()
        self._recall_stranded(ready)
        # The first that are free, so that the last can go unused and be unloaded.
        for slot in ready:
            if self._backlog.tasks and not slot.batches and not self._waits_for_more():
                slot.offer(self._backlog.take())
        if time.monotonic() - self._cancelled_at > AFTER_CANCEL:
            self._send_ahead(ready)
        self._on_change()

    def _stop_waiting(self) -> None:
        self._unready_since = self._unready_since or time.monotonic()
        if problem := self.crew.problem:
            self._give_back(problem)
        elif not self.entry or self._is_leaving:
            self._give_back("its model was unloaded")
        elif time.monotonic() - self._unready_since > AWAIT_RELOAD:
            # Those of the batch that crashed stay, or the one to blame would never be found.
            self._give_back("its model is being loaded again", lambda task: task.part is None)

    def _send_ahead(self, ready: list[Slot]) -> None:
        """A batch that can grow no more, so that its process need not wait for it."""
        for slot in sorted(ready, key=lambda slot: slot.since):
            is_full = len(self._backlog.tasks) >= self._backlog.batch_size
            if is_full and len(slot.batches) == 1 and not _lags(slot, ready):
                slot.offer(self._backlog.take())

    def _recall_stranded(self, ready: list[Slot]) -> None:
        is_starved = not self._backlog.tasks and not all(slot.batches for slot in ready)
        for slot in ready:
            if slot.ahead and (is_starved or _lags(slot, ready)):
                slot.recall()

    def _waits_for_more(self) -> bool:
        assert self.entry
        oldest = self._backlog.tasks[0]
        patience = max(self.entry.max_wait, AWAIT_INPUTS if self.expected else 0)
        left = oldest.since + patience - time.monotonic()
        if left <= 0 or oldest.part or len(self._backlog.tasks) >= self._backlog.batch_size:
            return False
        if self._end_of_wait:
            self._end_of_wait.cancel()
        self._end_of_wait = asyncio.get_running_loop().call_later(left, self._changed)
        return True

    def _give_back(self, why: str, applies: Callable[[Task], bool] = lambda _: True) -> None:
        for task in filter(applies, self._backlog.tasks):
            task.finish(Failure("worker_lost", f"given back to the queue: {why}"))
        self._backlog.tasks = [task for task in self._backlog.tasks if not task.result.done()]


def _lags(slot: Slot, others: list[Slot]) -> bool:
    """Whether another process has run a whole batch while this one is still at the same."""
    return any(slot.since < other.since - other.last_took for other in others)
