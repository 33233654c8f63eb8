"""Erases the jobs whose retention is over, and empties the folders that are on record as litter."""

import asyncio

from orchestrator.db import erasure, restore
from orchestrator.db.link import Link
from orchestrator.storage import keys
from orchestrator.worker.objects import Objects
from orchestrator.worker.patience import log

EVERY = 1.0


class Sweep:
    def __init__(self, link: Link, objects: Objects) -> None:
        self._link = link
        self._objects = objects
        self._sweeping = asyncio.Lock()
        self._has_warned = False

    async def step(self) -> None:
        await self.catch_up()
        await asyncio.sleep(EVERY)

    async def catch_up(self) -> None:
        async with self._sweeping:
            while await self._sweep_a_batch():
                pass

    async def _sweep_a_batch(self) -> bool:
        """Says whether there may be more."""
        if expired := await self._link.run(erasure.erase_expired()):
            log.info("erased jobs past their retention", extra={"count": expired})
        due = await self._link.run(erasure.take_due())
        if due.restored and not self._has_warned:
            self._has_warned = True
            log.warning(restore.UNDECIDED)
        if due.folders:
            deleted = await self._objects.delete_folders(list(map(keys.folder_of, due.folders)))
            await self._link.run(erasure.swept(due.folders))
            if deleted:
                log.info("deleted objects that no job needs", extra={"count": deleted})
        return bool(expired) or due.more
