"""One provider's processes in one worker: how many there are, and which gets what batch."""

import asyncio
import time
from collections import Counter
from collections.abc import Callable
from math import ceil
from typing import Any

from orchestrator.domain.errors import ConfigError
from orchestrator.domain.failure import Failure
from orchestrator.providers.local import devices
from orchestrator.providers.local.backlog import Backlog, Task
from orchestrator.providers.local.entry import LocalEntry
from orchestrator.providers.local.slot import EXIT_PATIENCE, Slot, log

TEND_EVERY = 0.1
FIND_DEVICES_AGAIN = 10.0
# A backlog that lasts this long gets another process.
GROW_AFTER = 1.0
# The jobs of one claim arrive apart, as their inputs are read, and should still share a batch.
AWAIT_INPUTS = 0.1
# Before a job is claimed to wait behind a slow batch, idle workers get this long to take it.
HEAD_START = 0.05
SLOW_BATCH = 0.25


class Pool:
    def __init__(self, name: str, on_change: Callable[[], object], *, lazy: bool = False) -> None:
        """A `lazy` pool starts one process at most, and only once a job waits for it."""
        self.entry: LocalEntry | None = None
        self.slots: list[Slot] = []
        # Jobs that are claimed for it, and have yet to be submitted.
        self.expected: set[object] = set()
        self._name = name
        self._on_change = on_change
        self._lazy = lazy
        self._backlog = Backlog()
        self._devices: list[devices.Device] = []
        self._no_devices: str | None = None
        self._find_devices_at = 0.0
        self._is_wanted = False
        self._wanted_since: float | None = None
        self._had_time_at = time.monotonic()
        self._requests_per_job = 1.0
        self._dispatch_is_due = False
        self._end_of_wait: asyncio.TimerHandle | None = None

    @property
    def ready(self) -> list[Slot]:
        return [slot for slot in self.slots if slot.phase == "ready"]

    @property
    def problem(self) -> str | None:
        """Why it is down. A pool that is only loading has no problem."""
        errors = [slot.load_error for slot in self._kept]
        return self._no_devices or (errors[0] if errors and all(errors) else None)

    @property
    def is_awaited(self) -> bool:
        return self._wanted_since is not None and not self.ready and not self.problem

    @property
    def most_requests(self) -> int:
        """In all of its processes at once."""
        return self.entry.max_batch * self._range[1] if self.entry else 0

    def room(self) -> int:
        """How many more jobs make one batch, still to start, for each process."""
        waited = time.monotonic() - (self._wanted_since or float("inf")) > HEAD_START
        slots = [s for s in self.ready if waited or not s.batches or s.last_took < SLOW_BATCH]
        unstarted = len(self._backlog.tasks) + sum(slot.ahead for slot in slots)
        free = len(slots) * self._backlog.batch_size - unstarted
        return max(ceil(free / self._requests_per_job - 0.01) - len(self.expected), 0)

    def note_demand(self, any_seen: bool, *, any_left: bool) -> None:
        """Whether the last claim saw jobs that this pool could run, and whether it left any."""
        self._is_wanted |= any_seen and not self.slots  # Even if another member has taken them.
        jobs_wait = any_seen and any_left
        self._wanted_since = (self._wanted_since or time.monotonic()) if jobs_wait else None

    def configure(self, entry: LocalEntry | None) -> None:
        """None unloads it."""
        before, self.entry = self.entry, entry
        if entry:
            self._backlog.max_batch = entry.max_batch
        if (before and before.recipe) != (entry and entry.recipe):
            self._devices, self._no_devices, self._find_devices_at = [], None, 0
            self._backlog.forget_the_model()
            for slot in self._kept:
                slot.retire()
            self._give_back("its provider was changed or disabled")
        elif entry:
            for slot in self._kept:
                slot.entry = entry
        self._changed()

    def submit(self, tasks: list[Task]) -> None:
        """The requests of one job."""
        self._requests_per_job += (len(tasks) - self._requests_per_job) / 4
        for task in tasks:
            self._backlog.add(task)
        self._changed()

    def cancel(self, task: Task) -> None:
        task.result.cancel()
        for slot in self.slots:
            slot.cancel(task)
        self._backlog.tasks = [each for each in self._backlog.tasks if each is not task]
        self._changed()

    def stop_expecting(self, job: object) -> None:
        if job in self.expected:
            self.expected.remove(job)
            self._changed()

    def report(self) -> list[dict[str, Any]]:
        return [slot.report() for slot in self.slots]

    async def tend(self) -> None:
        """To be called again and again."""
        if self.entry and not self._devices and time.monotonic() > self._find_devices_at:
            await self._find_devices(self.entry)
        for slot in [slot for slot in self.slots if slot.life.done()]:
            self.slots.remove(slot)
            self._changed()
            slot.life.result()
        for slot in self.slots:
            slot.kill_if_hung()
        if self.entry and self._devices:
            self._scale(self.entry)
        await asyncio.sleep(TEND_EVERY)

    async def close(self) -> None:
        self.configure(None)
        lives = [slot.life for slot in self.slots]
        for slot in self.slots:
            if slot.batches:  # Their jobs have been given up.
                slot.kill()
        try:
            await asyncio.wait_for(asyncio.gather(*lives), EXIT_PATIENCE * 2)
        except TimeoutError:
            log.warning("a model's process did not exit", extra={"provider": self._name})

    @property
    def _kept(self) -> list[Slot]:
        return [slot for slot in self.slots if not slot.is_retired]

    @property
    def _range(self) -> tuple[int, int]:
        if self._lazy or not self.entry:
            return 0, 1
        return self.entry.processes or (len(self._devices), len(self._devices))

    async def _find_devices(self, entry: LocalEntry) -> None:
        found, problem = [], None
        try:
            found = await asyncio.to_thread(devices.find, entry.devices)
        except ConfigError as error:
            problem = str(error)
        if self.entry and self.entry.recipe == entry.recipe:
            if problem and problem != self._no_devices:
                log.warning("cannot load a model", extra={"provider": self._name, "error": problem})
            self._devices, self._no_devices = found, problem
            self._find_devices_at = time.monotonic() + FIND_DEVICES_AGAIN
            self._changed()

    def _scale(self, entry: LocalEntry) -> None:
        (least, most), kept = self._range, self._kept
        has_work = bool(self._backlog.tasks or self.expected or any(s.ahead for s in kept))
        # Processes that are stopping count, since they still hold their memory.
        while len(self.slots) < max(least, has_work or self._is_wanted):
            self._add_slot(entry)
        self._is_wanted = False
        # No more load at once than are at work, since those may yet catch up.
        if self._is_behind() and has_work and len(self.slots) < min(most, 2 * len(self.ready)):
            self._add_slot(entry)
        unused = [slot for slot in kept if slot.unused_for > entry.idle_timeout]
        # A pool that is down is offered no jobs, so its last process has to go on trying.
        fewest = max(least, self.problem is not None)
        if len(kept) > most:
            kept[-1].retire()
        elif len(kept) > fewest and unused and not has_work:
            unused[-1].retire()

    def _is_behind(self) -> bool:
        if not self.ready or not all(slot.batches for slot in self.ready):
            self._had_time_at = time.monotonic()
        return time.monotonic() - self._had_time_at > GROW_AFTER

    def _add_slot(self, entry: LocalEntry) -> None:
        used = Counter(slot.device for slot in self.slots)
        device = min(self._devices, key=used.__getitem__)
        self.slots.append(
            Slot(self._name, entry, device, self._range[1], self._backlog, self._slot_changed)
        )

    def _slot_changed(self) -> None:
        self._on_change()  # At once, so that the next claim goes out before results are handled.
        self._changed()

    def _changed(self) -> None:
        """Soon, not now, so that requests which arrive together start together."""
        if not self._dispatch_is_due:
            self._dispatch_is_due = True
            asyncio.get_running_loop().call_soon(self._dispatch)

    def _dispatch(self) -> None:
        self._dispatch_is_due = False
        if problem := self.problem or (None if self.entry else "its provider was disabled"):
            self._give_back(problem)
        ready = self.ready
        self._recall_stranded(ready)
        # The first that are free, so that the last can go unused and be unloaded.
        for slot in ready:
            if self._backlog.tasks and not slot.batches and not self._waits_for_more():
                slot.offer(self._backlog.take())
        # A batch that can grow no more is sent ahead, so that the process need not wait for it.
        for slot in sorted(ready, key=lambda slot: slot.since):
            is_full = len(self._backlog.tasks) >= self._backlog.batch_size
            if is_full and len(slot.batches) == 1 and not _lags(slot, ready):
                slot.offer(self._backlog.take())
        self._on_change()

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

    def _give_back(self, why: str) -> None:
        tasks, self._backlog.tasks = self._backlog.tasks, []
        for task in tasks:
            task.finish(Failure("worker_lost", f"given back to the queue: {why}"))


def _lags(slot: Slot, others: list[Slot]) -> bool:
    """Whether another process has run a whole batch while this one is still at the same."""
    return any(slot.since < other.since - other.last_took for other in others)
