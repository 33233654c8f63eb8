"""One place on a device: the process in it, its batches, and its replacement when it fails."""

import asyncio
import logging
import signal
import time
from collections.abc import Callable
from contextlib import suppress
from itertools import count
from typing import Any, Literal

from orchestrator.domain.failure import Failure
from orchestrator.providers.local import wire
from orchestrator.providers.local.backlog import Backlog, Task
from orchestrator.providers.local.devices import Device
from orchestrator.providers.local.entry import LocalEntry
from orchestrator.providers.local.process import ModelProcess, describe_exit
from orchestrator.providers.secrets import of_environment

log = logging.getLogger("orchestrator.worker")
Phase = Literal["loading", "ready", "stopping", "error"]

EXIT_PATIENCE = 3.0
LONGEST_BACKOFF = 60.0
_numbers = count(1)


def backoff(faults: int) -> float:
    return min(0.25 * 2.0 ** min(faults, 10), LONGEST_BACKOFF)


class Slot:
    def __init__(
        self,
        provider: str,
        entry: LocalEntry,
        device: Device,
        processes: int,
        backlog: Backlog,
        on_change: Callable[[], object],
    ) -> None:
        self.entry = entry
        self.device = device
        self.phase: Phase = "loading"
        # Kept through further tries, until one of them works.
        self.load_error: str | None = None
        # The batches that the process has, by number: the one that runs, and then the next.
        self.batches: dict[int, list[Task]] = {}
        # When it began to load, to run its batch, or to be idle.
        self.since = time.monotonic()
        self.last_took = float("inf")
        self._provider = provider
        self._environment = device.environment(processes)
        self._scrubber = of_environment()
        self._backlog = backlog
        self._on_change = on_change
        self._process: ModelProcess | None = None
        self._retired = asyncio.Event()
        self._heard_at = self._used_at = self.since
        # Where more is known than its exit code.
        self._cause_of_end: Failure | None = None
        self._error: str | None = None
        self._faults = self.served = self.batches_run = 0
        self._tasks: dict[int, Task] = {}
        self.life = asyncio.create_task(self._live())

    @property
    def is_retired(self) -> bool:
        return self._retired.is_set()

    @property
    def ahead(self) -> int:
        """How many requests wait behind the batch that runs."""
        return sum(map(len, list(self.batches.values())[1:]))

    @property
    def unused_for(self) -> float:
        is_busy = self.batches or self.phase in ("loading", "stopping")
        return 0 if is_busy else time.monotonic() - self._used_at

    def offer(self, tasks: list[Task]) -> None:
        assert self._process
        if not self.batches:
            self.since = self._heard_at = time.monotonic()
        self.batches[number := next(_numbers)] = tasks
        for task in tasks:
            self._tasks[task.request.id] = task
            task.text_to_skip = task.text_told
        self._process.offer(wire.Batch(number, [task.request for task in tasks]))

    def recall(self) -> None:
        """Put the batches that have not started back in the backlog."""
        if self._process and self.batches and not self.is_retired:
            for number in self._process.recall():
                self._backlog.put_back(self._pop(number))

    def cancel(self, task: Task) -> None:
        if task.request.id in self._tasks:
            self.recall()
        if self._process and task.request.id in self._tasks:
            task.has_run = True
            self._process.send(wire.Cancelled(task.request.id))

    def retire(self) -> None:
        """Unload, once the batch that runs is done."""
        self.recall()
        self._retired.set()
        self._used_at = time.monotonic()
        if self._process and self.phase == "ready":
            self._process.ask_to_exit()
        else:
            self.kill()
        self._enter("stopping")

    def kill(self) -> None:
        if self._process:
            self._process.kill()

    def kill_if_hung(self) -> None:
        entry, now, why = self.entry, time.monotonic(), None
        if self.phase == "loading" and now - self.since > entry.load_timeout:
            why = f"the model did not load within its load_timeout of {entry.load_timeout:g} s"
        elif self.batches and now - self._heard_at > entry.timeout:
            why = f"the model neither finished nor reported progress for {entry.timeout:g} s"
        elif self.batches and now - self.since > entry.run_timeout:
            why = f"the model did not finish within its run_timeout of {entry.run_timeout:g} s"
        elif self.is_retired and not self.batches and now - self._used_at > EXIT_PATIENCE:
            why = "the model's process did not exit"
        if why and self._process:
            self._cause_of_end = Failure("timeout", why, lost=True)
            self.kill()

    def report(self) -> dict[str, Any]:
        busy, trouble = "working" if self.batches else "idle", self._backlog.trouble
        return {
            "pid": self._process and self._process.pid,
            "device": self.device.name,
            "state": busy if self.phase == "ready" else self.phase,
            "served": self.served,
            "mean_batch": round(self.served / self.batches_run, 1) if self.served else None,
            "queue_depth": self.ahead + len(self._backlog.tasks),
            "error": self._error or (trouble and self._scrubber.one_line(trouble)),
        }

    async def _live(self) -> None:
        try:
            while not self.is_retired:
                await self._run_a_process()
                # A first crash is mostly one bad input's doing, so it costs no wait.
                self._faults += 1
                if self._faults > 1 or self.load_error:
                    with suppress(TimeoutError):
                        await asyncio.wait_for(self._retired.wait(), backoff(self._faults))
        finally:
            self.phase = "stopping"
            self._retired.set()

    async def _run_a_process(self) -> None:
        self.since, self._cause_of_end = time.monotonic(), None
        try:
            process = self._process = ModelProcess(self._provider, self._environment)
        except OSError as error:
            self._ended(Failure("unavailable", f"no process can be started: {error}"), False)
            return
        self._enter("loading")
        try:
            load = wire.Load(self.entry.model, self.device.type, self.entry.options)
            async for message in process.messages(load):
                self._hear(message)
            was_loaded = self.phase != "loading"
            self.recall()
            self._enter("stopping")
        except BaseException:
            process.kill()
            raise
        finally:
            self._process = None
            code = await process.end(EXIT_PATIENCE)
        if code == -signal.SIGKILL and self.batches and not self._cause_of_end:
            last = self.batches[max(self.batches)]
            self._backlog.memory.ran_out(last[0].shape, len(last))
        crash = Failure("unavailable", describe_exit(code), lost=True)
        self._ended(self._cause_of_end or crash, was_loaded)

    def _ended(self, failure: Failure, was_loaded: bool) -> None:
        if self.batches:
            self._backlog.killed(self._pop(max(self.batches), has_run=True), failure)
        for number in list(self.batches):  # It had run, but its results were not sent in time.
            self._backlog.put_back(self._pop(number))
        self.since = time.monotonic()
        if self.is_retired:
            self._log(logging.INFO, "unloaded a model")
            self._on_change()
            return
        self._error = self._scrubber.one_line(failure.message)
        if not was_loaded:
            self.load_error = self._error
        event = "replacing a model's process" if was_loaded else "cannot load a model"
        self._log(logging.WARNING, event, error=self._error)
        self._enter("error")

    def _hear(self, message: wire.Loaded | wire.Reported | wire.Done | wire.Raised) -> None:
        self._heard_at = time.monotonic()
        if isinstance(message, wire.Reported):
            if task := self._tasks.get(message.request_id):
                task.hear(message.what, message.value)
        elif self.batches:
            assert not isinstance(message, wire.Loaded)
            self._batch_ended(message)
        elif isinstance(message, wire.Raised):
            self._log_traceback(message)
            self._cause_of_end = Failure(message.code, message.message)
        elif isinstance(message, wire.Loaded) and not self.is_retired:
            self._log(logging.INFO, "loaded a model", seconds=round(self._heard_at - self.since, 1))
            self._backlog.per_request = message.per_request
            self.load_error = self._error = None
            self.since = self._used_at = self._heard_at
            self._enter("ready")

    def _batch_ended(self, message: wire.Done | wire.Raised) -> None:
        batch = self._pop(min(self.batches), has_run=True)
        self.last_took = self._heard_at - self.since
        self.since = self._used_at = self._heard_at
        if isinstance(message, wire.Done):
            self._on_change()
            self._faults = 0
            self.served += len(batch)
            self.batches_run += 1
            self._backlog.done(batch, message.results)
        else:
            self._log_traceback(message, batch=len(batch))
            self._backlog.raised(batch, message)
            if message.cause == "fatal":
                self._cause_of_end = Failure(message.code, message.message)
                self.phase = "stopping"
            self._on_change()

    def _pop(self, number: int, *, has_run: bool = False) -> list[Task]:
        tasks = self.batches.pop(number)
        for task in tasks:
            del self._tasks[task.request.id]
            task.has_run |= has_run
        return tasks

    def _enter(self, phase: Phase) -> None:
        self.phase = phase
        self._on_change()

    def _log_traceback(self, raised: wire.Raised, **fields: object) -> None:
        traceback = self._scrubber.error(raised.traceback)
        self._log(logging.WARNING, "a model raised", **fields, traceback=traceback)

    def _log(self, level: int, event: str, **fields: object) -> None:
        log.log(
            level, event, extra={"provider": self._provider, "device": self.device.name} | fields
        )
