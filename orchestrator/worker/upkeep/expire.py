"""Fails the jobs that are out of time, or have no provider left."""

import asyncio

from orchestrator.db import upkeep
from orchestrator.db.link import Link
from orchestrator.worker.patience import log
from orchestrator.worker.view import View

EVERY = 1.0


class Expire:
    def __init__(self, link: Link, view: View) -> None:
        self._link = link
        self._view = view

    async def step(self) -> None:
        while count := await self._fail_a_batch():
            log.warning("failed jobs that can no longer run", extra={"count": count})
        await asyncio.sleep(EVERY)

    async def _fail_a_batch(self) -> int:
        count = await self._link.run(upkeep.stop_overdue())
        lanes = await self._link.run(upkeep.queued_lanes())
        await self._view.learn(lanes)
        for lane, any_overdue in lanes.items():
            if any_overdue:
                why = self._view.explain_wait(lane, quoting=False)
                count += await self._link.run(upkeep.fail_overdue(lane, why))
            if providers := self._view.removed_providers(lane):
                message = f"every provider that it could use was removed: {', '.join(providers)}"
                count += await self._link.run(upkeep.fail_abandoned(lane, providers, message))
        return count
