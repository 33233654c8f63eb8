"""Group commit: writes at once when idle, and whatever arrives meanwhile shares the next write."""

import asyncio
from collections import deque

from orchestrator.db import leases
from orchestrator.db.connection import DataRefused
from orchestrator.db.link import Link
from orchestrator.domain.lease import Settlement
from orchestrator.worker.patience import until_answered

MAX_BATCH = 256

Pending = tuple[Settlement, asyncio.Future[bool]]


class Settler:
    def __init__(self, link: Link) -> None:
        self.count = 0
        self._link = link
        self._pending: deque[Pending] = deque()
        self._arrived = asyncio.Event()

    async def settle(self, settlement: Settlement) -> bool:
        """Wait, through any outage, until it is written. False where the lease was lost."""
        written = asyncio.get_running_loop().create_future()
        self._pending.append((settlement, written))
        self._arrived.set()
        return bool(await written)

    async def write_next(self) -> None:
        while not self._pending:
            self._arrived.clear()
            await self._arrived.wait()
        size = min(len(self._pending), MAX_BATCH)
        await self._write([self._pending.popleft() for _ in range(size)])
        self.count += size

    async def _write(self, batch: list[Pending]) -> None:
        try:
            query = leases.settle([settlement for settlement, _ in batch])
            lost = await until_answered(
                self._link, query, "recording results", unless=(DataRefused,)
            )
        except DataRefused as error:
            if len(batch) > 1:  # One job's data must not fail another's write.
                await self._write(batch[: len(batch) // 2])
                await self._write(batch[len(batch) // 2 :])
            elif not batch[0][1].done():
                batch[0][1].set_exception(error)
            return
        for index, (_, written) in enumerate(batch):
            if not written.done():
                written.set_result(index not in lost)
