"""Passes the database's notifications on to the parts of the worker that wait for them."""

import asyncio

from orchestrator.db import channels
from orchestrator.db.link import Link
from orchestrator.worker.jobs import Jobs

# LISTEN is repeated this often, which finds a connection that has died silently.
RELISTEN_EVERY = 10.0


class Listen:
    def __init__(
        self, link: Link, jobs: Jobs, wake: asyncio.Event, outdated: asyncio.Event
    ) -> None:
        self._link = link
        self._jobs = jobs
        self._wake = wake
        self._outdated = outdated

    async def step(self) -> None:
        await self._link.run(channels.listen(channels.WORK, channels.FLEET, channels.CANCEL))
        # Something may have been missed before this.
        self._wake.set()
        self._outdated.set()
        async for notification in self._link.notifications(RELISTEN_EVERY):
            if notification.channel == channels.WORK:
                self._wake.set()
            elif notification.channel == channels.FLEET:
                self._outdated.set()
            else:
                self._jobs.lose(notification.payload)
