"""Messages, and the bytes that follow them, over a WebSocket. Both ends use it."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Callable, Coroutine, Iterable, Sequence
from contextlib import suppress
from typing import Any, Generic, NoReturn, Protocol, TypeVar

from pydantic import TypeAdapter, ValidationError

from orchestrator.providers.remote.wire import Close, Closed, Message, Ping

# Small enough for other connections to get their turn, and for a slow link to show signs of life.
CHUNK = 64_000
LEAST_CHUNK = 1000
FIRST_SILENCE = 15.0

M = TypeVar("M")


class Socket(Protocol):
    """Both methods raise `Closed`."""

    async def send(self, frame: str | bytes) -> None: ...
    async def receive(self) -> str | bytes: ...


class Channel(Generic[M]):
    def __init__(self, socket: Socket, incoming: TypeAdapter[M]) -> None:
        # For this many seconds, the other end may send nothing.
        self.silence = FIRST_SILENCE
        self._socket = socket
        self._incoming = incoming
        self._outbox: deque[tuple[Message, Sequence[bytes]]] = deque()
        self._has_mail = asyncio.Event()
        self._ending: asyncio.Future[Closed] = asyncio.get_running_loop().create_future()

    def send(self, message: Message, blobs: Sequence[bytes] = ()) -> None:
        """Returns at once, so that an end that does not read holds nobody up."""
        if not self._ending.done():
            self._outbox.append((message, blobs))
            self._has_mail.set()

    def withdraw(self, task_id: str) -> None:
        """Drop what has yet to be sent about that job."""
        self._outbox = deque(each for each in self._outbox if getattr(each[0], "id", "") != task_id)

    def close(self, code: int, reason: str) -> None:
        if not self._ending.done():
            self._ending.set_result(Closed(code, reason))

    async def run(self, reading: Coroutine[Any, Any, NoReturn]) -> NoReturn:
        """Write what is sent, beside that reader, until `Closed` is raised."""
        tasks = [asyncio.create_task(reading), asyncio.create_task(self._write())]
        ends: list[asyncio.Future[Any]] = [self._ending, *tasks]
        try:
            await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
            raise next(end for end in ends if end.done()).result()
        finally:
            for end in ends:
                end.cancel()
            self._outbox.clear()
            await asyncio.gather(*tasks, return_exceptions=True)

    async def receive(self) -> M:
        frame = await self._frame()
        if not isinstance(frame, str):
            raise Closed(Close.MALFORMED, "bytes came where a message was due")
        try:
            return self._incoming.validate_json(frame)
        except ValidationError as error:
            first = error.errors(include_input=False)[0]
            where = ".".join(map(str, first["loc"])) or "a message"
            raise Closed(Close.MALFORMED, f"{where}: {first['msg']}"[:200]) from None

    async def blobs(self, sizes: Iterable[int], on_bytes: Callable[[], object]) -> list[bytes]:
        return [b"".join([c async for c in self._chunks(size, on_bytes)]) for size in sizes]

    async def skip(self, sizes: Iterable[int]) -> None:
        for size in sizes:
            async for _ in self._chunks(size, lambda: None):
                pass

    async def _chunks(self, size: int, on_bytes: Callable[[], object]) -> AsyncIterator[bytes]:
        while size:
            frame = await self._frame()
            # With no least size, the list of a blob's frames could be far larger than the blob.
            if isinstance(frame, str) or not min(size, LEAST_CHUNK) <= len(frame) <= size:
                raise Closed(Close.MALFORMED, "the frames do not match the size that was announced")
            size -= len(frame)
            on_bytes()
            yield frame

    async def _frame(self) -> str | bytes:
        await asyncio.sleep(0)  # Frames that have piled up are read with no wait of their own.
        try:
            async with asyncio.timeout(self.silence):
                return await self._socket.receive()
        except TimeoutError:
            raise Closed(Close.SILENT, f"nothing came for {self.silence:g} s") from None

    async def _write(self) -> NoReturn:
        while True:
            await self._write_next()

    async def _write_next(self) -> None:
        if not self._outbox:
            self._has_mail.clear()
            with suppress(TimeoutError):
                async with asyncio.timeout(self.silence / 3):
                    await self._has_mail.wait()
        message, blobs = self._outbox.popleft() if self._outbox else (Ping(), ())
        await self._send_frame(message.model_dump_json())
        for blob in blobs:
            for start in range(0, len(blob), CHUNK):
                await self._send_frame(blob[start : start + CHUNK])
                await asyncio.sleep(0)

    async def _send_frame(self, frame: str | bytes) -> None:
        try:
            # Longer than for a read, since much of a buffer must drain before a write goes on.
            async with asyncio.timeout(4 * self.silence):
                await self._socket.send(frame)
        except TimeoutError:
            raise Closed(Close.SILENT, "the other end has stopped reading") from None
