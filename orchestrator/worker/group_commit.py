"""Group commit: writes at once when idle, and whatever arrives meanwhile shares the next write."""

import asyncio
from collections import deque
from collections.abc import Callable
from typing import Generic, TypeVar

from orchestrator.db import leases, peers, remote
from orchestrator.db.connection import DataRefused
from orchestrator.db.link import Link
from orchestrator.db.query import Query
from orchestrator.worker.patience import until_answered

MAX_BATCH = 256

T = TypeVar("T")


class GroupCommit(Generic[T]):
    """`query` writes a batch under its leases, and gives the indexes whose leases are lost."""

    def __init__(
        self, activity: str, link: Link, query: Callable[[list[T]], Query[list[int]]]
    ) -> None:
        self.activity = activity
        self.count = 0
        self._link = link
        self._query = query
        self._pending: deque[tuple[T, asyncio.Future[bool]]] = deque()
        self._arrived = asyncio.Event()

    def write(self, item: T) -> asyncio.Future[bool]:
        """Done once it is written, through any outage. False where the lease was lost."""
        written: asyncio.Future[bool] = asyncio.get_running_loop().create_future()
        self._pending.append((item, written))
        self._arrived.set()
        return written

    async def write_next(self) -> None:
        while not self._pending:
            self._arrived.clear()
            await self._arrived.wait()
        size = min(len(self._pending), MAX_BATCH)
        await self._write([self._pending.popleft() for _ in range(size)])
        self.count += size

    async def _write(self, batch: list[tuple[T, asyncio.Future[bool]]]) -> None:
        try:
            query = self._query([item for item, _ in batch])
            lost = await until_answered(self._link, query, self.activity, unless=(DataRefused,))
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


class Writes:
    """What a worker writes under its leases. On one connection, so that they cannot deadlock."""

    def __init__(self, link: Link) -> None:
        self.settlements = GroupCommit("recording results", link, leases.settle)
        self.submissions = GroupCommit("saving remote jobs", link, remote.save)
        self.handed_back = GroupCommit("handing jobs back", link, leases.hand_back)
        self.hung_up = GroupCommit("freeing slots", link, leases.hung_up)
        self.assignments = GroupCommit("assigning jobs", link, peers.assign)
        self.all = (
            self.settlements,
            self.submissions,
            self.handed_back,
            self.hung_up,
            self.assignments,
        )
