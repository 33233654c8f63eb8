"""Fails the queued jobs that are out of time, or have no provider left."""

import asyncio

from orchestrator.db import upkeep
from orchestrator.db.link import Link
from orchestrator.routing.lane import Lane
from orchestrator.routing.waiting import explain_wait
from orchestrator.worker.patience import log
from orchestrator.worker.view import View

EVERY = 1.0


class Expire:
    def __init__(self, link: Link, view: View) -> None:
        self._link = link
        self._view = view

    async def step(self) -> None:
        await self.expire()
        await asyncio.sleep(EVERY)

    async def expire(self) -> None:
        while count := await self._fail_a_batch():
            log.warning("failed queued jobs that can no longer run", extra={"count": count})

    async def _fail_a_batch(self) -> int:
        lanes = await self._link.run(upkeep.live_lanes())
        await self._view.learn(lanes["queued"] + lanes["overdue"])
        count = 0
        for lane in lanes["overdue"]:
            waited = explain_wait(Lane.parse(lane), self._view.snapshot(lane), self._view.fleet)
            message = f"its time ran out in the queue: {waited}"
            count += await self._link.run(upkeep.fail_overdue(lane, message))
        for lane in lanes["queued"]:
            members = self._view.snapshot(lane).members
            providers = sorted({members[index].provider for index in Lane.parse(lane).usable})
            if self._view.fleet.providers.keys().isdisjoint(providers):
                message = f"every provider that it could use was removed: {', '.join(providers)}"
                count += await self._link.run(upkeep.fail_abandoned(lane, providers, message))
        return count
