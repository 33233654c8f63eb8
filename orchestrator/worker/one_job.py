"""Carries a single job to its end, whichever workers make its attempts."""

import asyncio
import time

from orchestrator.db import jobs
from orchestrator.routing.waiting import gist
from orchestrator.worker import endings
from orchestrator.worker.patience import log
from orchestrator.worker.runtime import Runtime

EXPLAIN_AFTER = 2.0


async def claim_any(runtime: Runtime) -> str | None:
    await runtime.reclaim.reclaim()
    while True:
        loading = [runtime.models.pools[name] for name in runtime.models.loading]
        pause = await runtime.claimer.claim(most=1)
        if runtime.claimer.last_claimed or (pause and not any(p.is_awaited for p in loading)):
            return runtime.claimer.last_claimed
        await asyncio.sleep(pause)


class OneJob:
    def __init__(self, runtime: Runtime, job_id: str) -> None:
        self._runtime = runtime
        self._job_id = job_id
        self._waiting_since = time.monotonic()
        self._said = ""

    async def advance(self) -> float | None:
        """Gives the seconds until the next step, or None once the job has finished."""
        runtime = self._runtime
        if runtime.jobs:
            self._waiting_since = time.monotonic()
            return endings.POLL
        if not await runtime.errands.run(jobs.unfinished([self._job_id], None)):
            return None
        pause = await runtime.claimer.claim(self._job_id, most=1)
        place = await runtime.errands.run(jobs.place(self._job_id)) if pause else None
        if place and not runtime.jobs:
            await endings.check_can_run(runtime, place)
            holdup = place.holdup
            self._explain(holdup.reason if holdup else runtime.view.explain_wait(place.lane))
        return min(pause, endings.POLL)

    def _explain(self, why: str) -> None:
        if time.monotonic() - self._waiting_since > EXPLAIN_AFTER and gist(why) != self._said:
            self._said = gist(why)
            log.warning("waiting", extra={"job_id": self._job_id, "why": why})
