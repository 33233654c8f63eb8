"""The requests that wait for a model's process, and which of them may share a batch."""

import asyncio
import time
from collections import OrderedDict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from orchestrator.domain.failure import Failure
from orchestrator.providers.local import wire
from orchestrator.providers.local.memory import Memory
from orchestrator.providers.local.model import Report
from orchestrator.routing.failover import CALLERS_FAULTS

# When this many different requests fail in a row, each alone, the fault is the model's.
MODELS_FAULT_AFTER = 5
_REMEMBERED = 1000


@dataclass(eq=False, slots=True)
class Task:
    request: wire.Request
    input_sizes: list[tuple[int, int]]
    on_report: Callable[[Report, Any], None]
    result: asyncio.Future[wire.Made | Failure] = field(default_factory=asyncio.Future)
    since: float = field(default_factory=time.monotonic)
    # Requests share a batch only where this is equal.
    shape: str = ""
    # After a split, it shares a batch only with its own part of the one that failed.
    part: object = None
    has_run: bool = False
    # A request that runs again says again what was passed on the first time.
    text_told: int = 0
    text_to_skip: int = 0

    def hear(self, what: Report, value: Any) -> None:
        if what == "text":
            skip = min(self.text_to_skip, len(value))
            self.text_to_skip -= skip
            self.text_told += len(value := value[skip:])
        if value and not self.result.done():
            self.on_report(what, value)

    def finish(self, result: wire.Made | Failure) -> None:
        if not self.result.done():
            self.result.set_result(result)


class Backlog:
    def __init__(self) -> None:
        self.max_batch = 1
        self.per_request: frozenset[str] = frozenset()
        self.tasks: list[Task] = []
        self.memory = Memory()
        self._last_shape = ""
        self._failed: OrderedDict[int, None] = OrderedDict()
        self._failed_in_a_row = 0
        self._since_success: tuple[int, str] = 0, ""

    @property
    def trouble(self) -> str | None:
        """A model's own bug can look like its callers' faults, which move no breaker."""
        count, last = self._since_success
        return f"its last {count} requests failed: {last}" if count >= MODELS_FAULT_AFTER else None

    @property
    def batch_size(self) -> int:
        """The most that the next batch may hold."""
        shape = self.tasks[0].shape if self.tasks else self._last_shape
        return self.memory.batch_size(shape, self.max_batch)

    def add(self, task: Task) -> None:
        request = task.request
        shared = sorted(item for item in request.params.items() if item[0] not in self.per_request)
        # With no size asked for, the inputs decide it.
        inputs = len(request.inputs) if "size" in request.params else task.input_sizes
        task.shape = repr((request.model, shared, inputs, request.mask is None))
        self.tasks.append(task)

    def take(self) -> list[Task]:
        """The oldest request, and as many as can run with it."""
        first, size = self.tasks[0], self.batch_size
        self._last_shape = first.shape
        batch = [t for t in self.tasks if t.part is first.part and t.shape == first.shape][:size]
        taken = set(batch)
        self.tasks = [task for task in self.tasks if task not in taken]
        return batch

    def put_back(self, tasks: Iterable[Task]) -> None:
        self.tasks += (task for task in tasks if not task.result.done())
        self.tasks.sort(key=lambda task: task.request.id)

    def forget_the_model(self) -> None:
        self.memory = Memory()
        self._failed_in_a_row, self._since_success = 0, (0, "")

    def done(self, batch: list[Task], results: list[wire.Made | wire.Refused]) -> None:
        self.memory.fitted(batch[0].shape, len(batch))
        for task, result in zip(batch, results, strict=True):
            if isinstance(result, wire.Refused):
                task.finish(self._blame(task, Failure(*result)))
            else:
                self._failed_in_a_row, self._since_success = 0, (0, "")
                task.finish(result)

    def raised(self, batch: list[Task], error: wire.Raised) -> None:
        if error.cause == "memory":
            self.memory.ran_out(batch[0].shape, len(batch))
        if error.cause == "fatal":
            self.killed(batch, Failure(error.code, error.message))
        elif len(batch) == 1:
            batch[0].finish(self._blame(batch[0], Failure(error.code, error.message)))
        elif error.cause == "memory":
            self.put_back(batch)
        else:
            self._split(batch[: len(batch) // 2], batch[len(batch) // 2 :])

    def killed(self, batch: list[Task], failure: Failure) -> None:
        """Halving would cost a reload at each step, so each request runs alone."""
        if len(batch) == 1:
            batch[0].finish(self._blame(batch[0], failure))
        else:
            self._split(*([task] for task in batch))

    def _split(self, *parts: list[Task]) -> None:
        for part in parts:
            mark = object()
            for task in part:
                task.part = mark
        self.put_back(task for part in parts for task in part)

    def _blame(self, task: Task, failure: Failure) -> Failure:
        """A few bad inputs and their retries must not open the breaker on everybody's jobs."""
        self._since_success = self._since_success[0] + 1, failure.message
        if failure.code in CALLERS_FAULTS:
            return failure
        identity = hash((task.request.prompt, *task.request.inputs))
        self._failed_in_a_row += identity not in self._failed
        self._failed[identity] = None
        if len(self._failed) > _REMEMBERED:
            self._failed.popitem(last=False)
        failure.isolated = self._failed_in_a_row < MODELS_FAULT_AFTER
        return failure
