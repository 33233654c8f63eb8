"""The WebSocket that dial-out workers connect to."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import TYPE_CHECKING

from fastapi import APIRouter, FastAPI, WebSocket, WebSocketDisconnect

from orchestrator.db import fleet
from orchestrator.domain.access import ApiKey
from orchestrator.domain.errors import OrchestratorError
from orchestrator.providers.remote import wire
from orchestrator.providers.remote.wire import Close, Closed
from orchestrator.routing.fleet import REMOTE
from orchestrator.server.callers import ask, client_of, find_key

if TYPE_CHECKING:
    from orchestrator.worker.reception import Reception

# The WebSocket protocol's own codes for a frame that is broken, not UTF-8 or too large.
_BAD_FRAMES = (1002, 1007, 1009)
_LONGEST_REASON = 120
CLOSE_TIMEOUT = 2.0
LOOK_EVERY = 30.0

router = APIRouter()


class _Socket:
    def __init__(self, websocket: WebSocket) -> None:
        self._websocket = websocket

    async def send(self, frame: str | bytes) -> None:
        kind = "text" if isinstance(frame, str) else "bytes"
        with suppress(WebSocketDisconnect, RuntimeError):  # The reader is about to learn why.
            await self._websocket.send({"type": "websocket.send", kind: frame})

    async def receive(self) -> str | bytes:
        message = await self._websocket.receive()
        if message["type"] == "websocket.disconnect":
            raise _ending(message.get("code", 1006))
        frame: str | bytes = message.get("text") or message.get("bytes") or b""
        if (
            len(frame) > wire.MAX_FRAME_BYTES
        ):  # Where the service is mounted, the server's may differ.
            raise _ending(1009)
        return frame


@router.websocket(wire.PATH)
async def receive_peer(websocket: WebSocket) -> None:
    # Accepted first, since a refusal's reason reaches more clients in a close frame than in HTTP.
    await websocket.accept()
    try:
        key = await _worker_key(websocket)
        await _reception(websocket.app).receive(key.id, key.provider or "", _Socket(websocket))
    except Closed as closed:
        reason = str(closed).encode()[:_LONGEST_REASON].decode(errors="ignore")
        with suppress(WebSocketDisconnect, RuntimeError, TimeoutError):
            await asyncio.wait_for(websocket.close(closed.code, reason), CLOSE_TIMEOUT)


@asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[None]:
    starting = asyncio.create_task(_start_if_needed(app))
    yield
    starting.cancel()
    if reception := getattr(app.state, "reception", None):
        await reception.close()


async def _start_if_needed(app: FastAPI) -> None:
    """Leases and deadlines must be looked after even while no peer is connected."""
    while True:
        with suppress(OrchestratorError):
            known = await ask(app.state.client, fleet.read())
            if REMOTE in map(known.kind_of, known.providers):
                _reception(app).start()
                return
        await asyncio.sleep(LOOK_EVERY)


def _reception(app: FastAPI) -> "Reception":
    if not hasattr(app.state, "reception"):
        from orchestrator.worker.reception import Reception  # Most servers never need a worker.

        app.state.reception = Reception(app.state.client._client._backend.settings)
    reception: Reception = app.state.reception
    return reception


async def _worker_key(websocket: WebSocket) -> ApiKey:
    scheme, _, secret = websocket.headers.get("authorization", "").partition(" ")
    try:
        key = await find_key(client_of(websocket), secret.strip())
    except OrchestratorError:
        raise Closed(Close.TRY_LATER, "the server cannot use its database") from None
    if not key or scheme.lower() != "bearer":
        raise Closed(Close.UNAUTHORIZED, "its key is not known, or was revoked")
    if key.role != "worker":
        raise Closed(Close.UNAUTHORIZED, "its key was not made with `keys create --worker`")
    return key


def _ending(code: int) -> Closed:
    if code in _BAD_FRAMES:
        return Closed(Close.MALFORMED, "a frame is broken, or too large")
    if code == Close.GOODBYE:
        return Closed(code, "it said goodbye")
    return Closed(Close.TRY_LATER, "the connection was lost")
