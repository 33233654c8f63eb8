"""Turns a call into requests for a pool, and their results into an answer."""

import asyncio
import random
from collections import Counter
from functools import partial
from itertools import count
from typing import Any

from orchestrator.domain.failure import Failure
from orchestrator.providers import parts
from orchestrator.providers.adapter import Adapter
from orchestrator.providers.call import Answer, Call
from orchestrator.providers.local import pictures, wire
from orchestrator.providers.local.backlog import Task
from orchestrator.providers.local.entry import LocalEntry
from orchestrator.providers.local.model import Report
from orchestrator.providers.local.pool import Pool

_ids = count()


class Local(Adapter):
    entry_type = LocalEntry
    # Set by the worker that serves it.
    pool: Pool

    async def generate(self, call: Call) -> Answer:
        reports = _Reports(call)
        tasks = [_task(call, index, reports) for index in range(call.n)]
        self.pool.submit(tasks)
        try:
            results = [await task.result for task in tasks]
        except asyncio.CancelledError:
            for task in tasks:
                self.pool.cancel(task)
            call.receipt.may_be_sent = any(task.has_run for task in tasks)
            raise
        if self.entry.replaces(call.member.model):
            call.receipt.warnings.append(f"the provider's model is now {self.entry.model}")
        return await _answer(call, results)


class _Reports:
    """Passes on what a model says about each of a call's outputs."""

    def __init__(self, call: Call) -> None:
        self._call = call
        self._progress: dict[int, float] = {}
        self._usage: dict[int, Counter[str]] = {}

    def hear(self, index: int, what: Report, value: Any) -> None:
        call = self._call
        if what == "text":
            call.report_text(value, index)
        elif what == "progress" and 0 <= value <= 1:
            self._progress[index] = value
            call.report_progress(sum(self._progress.values()) / call.n)
        elif what == "warning" and value not in call.receipt.warnings:
            call.receipt.warnings.append(value)
        elif what == "usage":
            self._usage[index] = Counter(value)
            call.receipt.usage = dict(sum(self._usage.values(), Counter()))


def _task(call: Call, index: int, reports: _Reports) -> Task:
    params = parts.params_for(call.params | call.member.extra_body, index, 1)
    request = wire.Request(
        id=next(_ids),
        model=call.member.model,
        prompt=call.prompt,
        params=params,
        seed=params["seed"] if "seed" in params else random.getrandbits(32),
        inputs=[image.data for image in call.inputs],
        mask=call.mask,
    )
    sizes = [(image.width, image.height) for image in call.inputs]
    return Task(request, sizes, partial(reports.hear, index))


async def _answer(call: Call, results: list[wire.Made | Failure]) -> Answer:
    failures = [result for result in results if isinstance(result, Failure)]
    own = [failure for failure in failures if not failure.never_started]
    # Where the pool only gave some back, another worker can make them all: nothing was paid.
    if len(failures) == len(results) or (failures and not own):
        raise parts.gravest(own or failures).without_traceback()
    call.receipt.warnings += [f"one of {call.n} outputs failed: {f.message}" for f in failures]
    outputs = [output for made in results if isinstance(made, list) for output in made]
    if outputs and all(isinstance(output, str) != (call.kind == "text") for output in outputs):
        gave = "an image or bytes" if call.kind == "text" else "a str"
        raise Failure("no_output", f"the model gave {gave}, but its route's kind is {call.kind}")
    answer = Answer()
    for output in outputs:
        if isinstance(output, str):
            answer.texts.append(output)
        elif isinstance(output, bytes):
            answer.images.append(output)
        else:
            answer.images.append(await asyncio.to_thread(pictures.to_png, output))
    return answer
