"""The worker's way to the store: off the event loop, and patient with outages."""

import asyncio
import os
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import TypeVar

from orchestrator.domain.errors import StorageError
from orchestrator.domain.generation import ImageInfo
from orchestrator.storage import images
from orchestrator.storage.store import ObjectMissing, Store
from orchestrator.worker.patience import Trouble, log

T = TypeVar("T")
TRANSFER_THREADS = 32


class Objects:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._transfers = ThreadPoolExecutor(TRANSFER_THREADS, "orchestrator-store")
        self._decoders = ThreadPoolExecutor(min(os.cpu_count() or 1, 16), "orchestrator-image")
        self._failing = 0
        self._proven = False

    @property
    def writable(self) -> bool:
        """A worker buys nothing that it could not keep."""
        return self._proven and not self._failing

    async def prove_writable(self) -> None:
        """Raises `StorageError`, unless a write has worked since the last one that failed."""
        if not self._proven:
            await self.delete([await self._transfer(self._store.write_probe)])
            self._proven = True

    async def decode(self, data: bytes) -> tuple[ImageInfo, bytes]:
        return await asyncio.get_running_loop().run_in_executor(self._decoders, images.decode, data)

    async def patiently(
        self, job_id: str, transfer: Callable[[Store], T], wanted: Callable[[], bool]
    ) -> T | None:
        """Repeat a transfer until it works. Gives None once it is no longer wanted."""
        trouble = Trouble("using the store", longest_pause=2, job_id=job_id)
        failed = False
        try:
            while wanted():
                try:
                    return await self._transfer(partial(transfer, self._store))
                except ObjectMissing:
                    raise
                except StorageError as error:
                    self._failing += not failed
                    self._proven, failed = False, True
                    await trouble.pause_after(error)
            return None
        finally:
            self._failing -= failed

    async def delete(self, keys: Iterable[str]) -> None:
        for key in keys:
            try:
                await self._transfer(partial(self._store.delete, key))
            except StorageError as error:
                log.warning("left an unused object", extra={"key": key, "error": str(error)})

    def close(self) -> None:
        self._transfers.shutdown(wait=False, cancel_futures=True)
        self._decoders.shutdown(wait=False, cancel_futures=True)

    async def _transfer(self, work: Callable[[], T]) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._transfers, work)
