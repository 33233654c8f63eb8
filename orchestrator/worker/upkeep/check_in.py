"""Refreshes this worker's view of the fleet, and tells the fleet what this worker serves."""

import asyncio
import time

from orchestrator.db import fleet
from orchestrator.db.link import Link
from orchestrator.routing.fleet import Advert
from orchestrator.worker.capacity import Capacity
from orchestrator.worker.jobs import Jobs
from orchestrator.worker.objects import Objects
from orchestrator.worker.patience import wait_for
from orchestrator.worker.view import View

REFRESH_EVERY = 1.0
ADVERTISE_EVERY = 3.0
REPORT_EVERY = 0.25


class CheckIn:
    def __init__(
        self,
        name: str,
        capacity: Capacity,
        link: Link,
        view: View,
        jobs: Jobs,
        objects: Objects,
        wake: asyncio.Event,
        outdated: asyncio.Event,
    ) -> None:
        # A worker for one job stays unseen, or others would wait for it long after it has gone.
        self.visible = False
        self._name = name
        self._capacity = capacity
        self._link = link
        self._view = view
        self._jobs = jobs
        self._objects = objects
        self._wake = wake
        self._outdated = outdated
        self._advertised: Advert | None = None
        self._advertised_at = 0.0

    async def step(self) -> None:
        await wait_for(self._outdated, REFRESH_EVERY)
        await self.check_in()

    async def check_in(self) -> None:
        self._outdated.clear()
        before = self._view.fleet
        await self._view.refresh()
        if self._view.fleet != before:
            self._wake.set()
        due = time.monotonic() - self._advertised_at > ADVERTISE_EVERY
        if due or self._view.advert != self._advertised:
            await self._show_life()

    async def report_models(self) -> None:
        active = self._view.models.active
        await active.wait()
        await asyncio.sleep(REPORT_EVERY)  # First, so as not to be in the way of a lone request.
        active.clear()
        await self._show_life()

    async def check_out(self) -> None:
        if self.visible:
            self.visible = False
            await self._advertise(stopped=True)

    async def _show_life(self) -> None:
        # A worker that cannot take jobs falls silent, and after a minute they go to other tiers.
        if self.visible and self._objects.writable:
            await self._advertise(stopped=False)

    async def _advertise(self, *, stopped: bool) -> None:
        advert = self._view.advert
        query = fleet.check_in(
            self._name,
            advert,
            self._capacity.total,
            len(self._jobs),
            self._view.models.report(),
            self._view.peers.report(),
            stopped=stopped,
            changed=advert != self._advertised,
        )
        await self._link.run(query)
        self._advertised, self._advertised_at = advert, time.monotonic()
