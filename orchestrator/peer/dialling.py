"""Opens the WebSocket to a server."""

import ipaddress
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from urllib.parse import urlsplit
from urllib.request import getproxies, proxy_bypass

import aiohttp

from orchestrator.domain.errors import ConfigError
from orchestrator.providers.remote import wire
from orchestrator.providers.remote.wire import Close, Closed

CONNECT_TIMEOUT = 10.0
# A job's prompt and parameters, with every character escaped.
MAX_MESSAGE_BYTES = 16_000_000
_SCHEMES = {"wss": "wss", "https": "wss", "ws": "ws", "http": "ws"}
_DROPPED = 1006


def endpoint(url: str, *, allow_plain: bool) -> str:
    """The address to dial, for that of the service."""
    try:
        parts = urlsplit(url.strip())
        is_valid = parts.scheme in _SCHEMES and parts.hostname and parts.port != 0
    except ValueError:
        is_valid = False
    if not is_valid or "@" in parts.netloc or parts.query:
        raise ConfigError("expected the server's address, such as wss://host, with no key in it")
    if _SCHEMES[parts.scheme] == "ws" and not allow_plain and not _is_loopback(parts.hostname):
        raise ConfigError(
            f"{parts.scheme}:// would send the key and every prompt in the clear; "
            "use wss://, or --allow-plain on a network that you trust"
        )
    prefix = parts.path.rstrip("/").removesuffix(wire.PATH).removesuffix("/v1")
    return f"{_SCHEMES[parts.scheme]}://{parts.netloc}{prefix}{wire.PATH}"


class Socket:
    def __init__(self, socket: aiohttp.ClientWebSocketResponse) -> None:
        self._socket = socket

    async def send(self, frame: str | bytes) -> None:
        # The reader is about to learn why it has ended.
        with suppress(aiohttp.ClientError, OSError):
            if isinstance(frame, str):
                await self._socket.send_str(frame)
            else:
                await self._socket.send_bytes(frame)

    async def receive(self) -> str | bytes:
        frame = await self._socket.receive()
        if frame.type in (aiohttp.WSMsgType.TEXT, aiohttp.WSMsgType.BINARY):
            data: str | bytes = frame.data
            return data
        if frame.type == aiohttp.WSMsgType.CLOSE:
            raise Closed(frame.data, frame.extra or "the server closed the connection")
        raise Closed(_DROPPED, "the connection was lost")

    async def say_goodbye(self) -> None:
        """Tells the server that the peer will not be back for its jobs."""
        await self._socket.close(code=Close.GOODBYE)


@asynccontextmanager
async def dial(url: str, key: str) -> AsyncIterator[Socket]:
    """Raises `Closed` where it cannot connect. At the end, the connection is just dropped."""
    timeout = aiohttp.ClientTimeout(total=CONNECT_TIMEOUT)
    async with aiohttp.ClientSession(timeout=timeout, middlewares=[_no_redirects]) as session:
        try:
            socket = await session.ws_connect(
                url,
                headers={"authorization": f"Bearer {key}"},
                proxy=_proxy_for(url),
                max_msg_size=MAX_MESSAGE_BYTES,
                timeout=aiohttp.ClientWSTimeout(ws_close=2),
            )
        except aiohttp.WSServerHandshakeError as error:
            why = f"{url} answered HTTP {error.status}, and opened no WebSocket"
            raise Closed(_DROPPED, why) from None
        except (aiohttp.ClientError, OSError) as error:
            why = (
                getattr(error, "certificate_error", None)
                or getattr(error, "os_error", None)
                or type(error).__name__
            )
            raise Closed(_DROPPED, f"cannot connect to {url}: {why}") from None
        yield Socket(socket)


async def _no_redirects(
    request: aiohttp.ClientRequest, send: aiohttp.ClientHandlerType
) -> aiohttp.ClientResponse:
    """One could lead to a plain connection, or to another server."""
    response = await send(request)
    if 300 <= response.status < 400:
        response.close()
        raise Closed(_DROPPED, f"{request.url} answered with a redirect, which is not followed")
    return response


def _proxy_for(url: str) -> str | None:
    parts = urlsplit(url)
    if _is_loopback(parts.hostname) or proxy_bypass(parts.netloc):
        return None
    return getproxies().get("https" if parts.scheme == "wss" else "http")


def _is_loopback(host: str | None) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host or "").is_loopback
    return host == "localhost"
