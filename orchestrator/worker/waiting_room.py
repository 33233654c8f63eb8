"""Bounds the memory of images that wait to be decoded and stored."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing
from itertools import accumulate, pairwise

from orchestrator.providers.spool import Spool

MOST_BYTES = 256_000_000


class WaitingRoom:
    def __init__(self) -> None:
        self._held = 0
        self._line = asyncio.Lock()
        self._freed = asyncio.Event()

    @asynccontextmanager
    async def turn(self, images: list[bytes]) -> AsyncIterator[None]:
        """Until there is room, the images wait on disk and their list is empty."""
        size = sum(map(len, images))
        if self._line.locked() or not self._fits(size):
            await self._wait_on_disk(images, size)
        self._held += size
        try:
            yield
        finally:
            self._held -= size
            self._freed.set()

    def _fits(self, size: int) -> bool:
        return not self._held or self._held + size <= MOST_BYTES

    async def _wait_on_disk(self, images: list[bytes], size: int) -> None:
        ends = list(accumulate(map(len, images), initial=0))
        with closing(Spool()) as spool:  # One for the job, since each takes a file descriptor.
            while images:
                spool.add(images.pop(0))
            spool.spill()
            async with self._line:
                while not self._fits(size):
                    self._freed.clear()
                    await self._freed.wait()
            data = spool.read()
        images += [data[start:end] for start, end in pairwise(ends)]
