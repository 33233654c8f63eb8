"""The worker's way to the store: off the event loop, and patient with outages."""

import asyncio
import os
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import NamedTuple, TypeVar

from orchestrator.domain.errors import StorageError
from orchestrator.domain.generation import ImageInfo
from orchestrator.storage import images
from orchestrator.storage.quick_png import QuickPng
from orchestrator.storage.store import ObjectMissing, Store
from orchestrator.worker.patience import Trouble, log
from orchestrator.worker.waiting_room import WaitingRoom

T = TypeVar("T")
TRANSFER_THREADS = 32
READ_TRIES = 3


class Upload(NamedTuple):
    key: str
    data: bytes
    mime_type: str


class Objects:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._transfers = ThreadPoolExecutor(TRANSFER_THREADS, "orchestrator-store")
        self._decoders = ThreadPoolExecutor(min(os.cpu_count() or 1, 16), "orchestrator-image")
        self.waiting_room = WaitingRoom()
        self._quick_png = QuickPng()
        self._failing: set[str] = set()
        self._proven = False

    @property
    def writable(self) -> bool:
        """A worker buys nothing that it could not keep."""
        return self._proven and not self._failing

    async def prove_writable(self) -> None:
        """Raises `StorageError`, unless a write has worked since the last one that failed."""
        if not self._proven:
            await self._transfer(self._store.probe)
            self._proven = True

    async def decode(self, data: bytes) -> tuple[ImageInfo, bytes]:
        work = partial(images.decode, data, self._quick_png)
        return await asyncio.get_running_loop().run_in_executor(self._decoders, work)

    async def get(self, job_id: str, key: str) -> bytes:
        """Waits out an outage. Raises where the store works and only this object does not."""
        trouble = Trouble("reading an input", longest_pause=2, job_id=job_id)
        tries_left = READ_TRIES
        while True:
            try:
                return await self._transfer(partial(self._store.get, key))
            except StorageError as error:
                if isinstance(error, ObjectMissing) or not tries_left:
                    raise
                self._proven = False
                await trouble.pause_after(error)
            with suppress(StorageError):
                await self.prove_writable()
                tries_left -= 1

    async def put(self, job_id: str, upload: Upload, wanted: Callable[[], bool]) -> None:
        """Repeats the upload until it works, or is no longer wanted."""
        trouble = Trouble("uploading", longest_pause=2, job_id=job_id)
        try:
            while wanted():
                try:
                    return await self._transfer(partial(self._store.put, *upload))
                except StorageError as error:
                    self._failing.add(upload.key)
                    self._proven = False
                    await trouble.pause_after(error)
        finally:
            self._failing.discard(upload.key)

    async def delete(self, keys: Iterable[str]) -> None:
        for key in keys:
            try:
                await self._transfer(partial(self._store.delete, key))
            except StorageError as error:
                log.warning("left an unused object", extra={"key": key, "error": str(error)})

    async def delete_folders(self, folders: list[str]) -> int:
        return await self._transfer(partial(self._store.delete_folders, folders))

    def close(self) -> None:
        self._transfers.shutdown(wait=False, cancel_futures=True)
        self._decoders.shutdown(wait=False, cancel_futures=True)
        self._quick_png.close()

    async def _transfer(self, work: Callable[[], T]) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._transfers, work)
