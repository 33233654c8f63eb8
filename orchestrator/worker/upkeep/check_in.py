"""Refreshes this worker's view of the fleet, and tells the fleet what this worker serves."""

import asyncio
import time

from orchestrator.db import fleet
from orchestrator.db.link import Link
from orchestrator.routing.fleet import Advert
from orchestrator.worker.jobs import Jobs
from orchestrator.worker.objects import Objects
from orchestrator.worker.patience import wait_for
from orchestrator.worker.view import View

REFRESH_EVERY = 1.0
ADVERTISE_EVERY = 3.0


class CheckIn:
    def __init__(
        self,
        name: str,
        concurrency: int,
        link: Link,
        view: View,
        jobs: Jobs,
        objects: Objects,
        wake: asyncio.Event,
    ) -> None:
        self.outdated = asyncio.Event()
        # A worker for one job stays unseen, or others would wait for it long after it has gone.
        self.visible = False
        self._name = name
        self._concurrency = concurrency
        self._link = link
        self._view = view
        self._jobs = jobs
        self._objects = objects
        self._wake = wake
        self._advertised: Advert | None = None
        self._advertised_at = 0.0

    async def step(self) -> None:
        await wait_for(self.outdated, REFRESH_EVERY)
        await self.check_in()

    async def check_in(self) -> None:
        self.outdated.clear()
        before = self._view.fleet
        await self._view.refresh()
        if self._view.fleet != before:
            self._wake.set()
        due = time.monotonic() - self._advertised_at > ADVERTISE_EVERY
        # A worker that cannot take jobs falls silent, and after a minute they go to other tiers.
        if (
            self.visible
            and self._objects.writable
            and (due or self._view.advert != self._advertised)
        ):
            await self._advertise(stopped=False)

    async def check_out(self) -> None:
        if self.visible:
            self.visible = False
            await self._advertise(stopped=True)

    async def _advertise(self, *, stopped: bool) -> None:
        advert = self._view.advert
        query = fleet.check_in(
            self._name,
            advert,
            self._concurrency,
            len(self._jobs),
            stopped=stopped,
            changed=advert != self._advertised,
        )
        await self._link.run(query)
        self._advertised, self._advertised_at = advert, time.monotonic()
