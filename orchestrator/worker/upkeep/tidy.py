"""Keeps the tables that claims read small, and the counts behind charts up to date."""

import asyncio
import time

from orchestrator.db import upkeep
from orchestrator.db.link import Link
from orchestrator.worker.group_commit import Writes

# Autovacuum comes by once a minute, in which a busy fleet leaves enough dead rows to slow claims.
VACUUM_AFTER_JOBS = 5000
FORGET_EVERY = 60.0


class Tidy:
    def __init__(self, link: Link, writes: Writes) -> None:
        self._link = link
        self._settled = writes.settlements
        self._vacuumed_at_count = 0
        self._forgot_at = time.monotonic()

    async def step(self) -> None:
        started = time.monotonic()
        await self._link.run(upkeep.fold_depths())
        if self._settled.count - self._vacuumed_at_count >= VACUUM_AFTER_JOBS:
            self._vacuumed_at_count = self._settled.count
            await self._link.run(upkeep.vacuum())
        if started - self._forgot_at > FORGET_EVERY:
            self._forgot_at = started
            await self._link.run(upkeep.forget_stale_rows())
            await self._link.run(upkeep.forget_empty_lanes())
            await self._link.run(upkeep.count_minutes())
        # The longer a vacuum of a large queue takes, the less often it runs.
        await asyncio.sleep(1 + 20 * (time.monotonic() - started))
