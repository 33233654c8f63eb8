"""Sends one HTTP request, once, and tells whether a failure came before or after sending."""

import asyncio
import json
import time
from dataclasses import dataclass
from email.utils import parsedate_to_datetime
from math import isfinite
from typing import Any
from urllib.request import getproxies, proxy_bypass

import aiohttp
import httpx
from httpx_aiohttp import AiohttpTransport
from pydantic_core import from_json

from orchestrator.domain.failure import Code, Failure

CONNECT_TIMEOUT = 10.0
# Shorter than servers' usual five seconds. A request sent on a connection that the server is
# just closing would be an attempt with an unknown outcome.
_LIMITS = httpx.Limits(max_connections=None, keepalive_expiry=4)
_MAX_ERROR_BYTES = 1_000_000
_NEVER_SENT = (
    aiohttp.ClientConnectorError,
    aiohttp.ConnectionTimeoutError,
    aiohttp.ClientHttpProxyError,
    aiohttp.InvalidURL,
)
_STATUS_CODES: dict[int, Code] = {
    401: "unauthorized",
    402: "quota",
    403: "unauthorized",
    404: "model_not_found",
    408: "unavailable",
    409: "unavailable",
    429: "rate_limited",
}
# A gateway gave up on an origin that may still have done, and billed, the work.
GATEWAY_TIMEOUTS = frozenset({504, 524})


@dataclass(frozen=True, slots=True)
class Reply:
    status: int
    headers: httpx.Headers
    body: bytes

    @property
    def ok(self) -> bool:
        return 200 <= self.status < 300

    def json(self) -> Any:
        """The parsed body, or None where it is not JSON."""
        try:
            return from_json(self.body, cache_strings="keys")
        except ValueError:
            pass
        # The quick parser refuses half an emoji, which a text cut at its limit can end with.
        try:
            return json.loads(self.body)
        except (ValueError, RecursionError):
            return None

    def named_wait(self) -> float | None:
        """The seconds that the headers ask us to wait."""
        for name, unit in (("retry-after-ms", 0.001), ("retry-after", 1)):
            if (wait := _seconds(self.headers.get(name, ""), unit)) is not None:
                return wait
        return None


class Http:
    """Follows no redirect and keeps no cookie, so credentials go only where they are put."""

    def __init__(self) -> None:
        self._transports: dict[str | None, AiohttpTransport] = {}
        self._proxies = getproxies()

    async def send(self, request: httpx.Request, timeout: float, max_bytes: int) -> Reply:
        """`timeout` bounds the whole exchange, so that a dripping answer ends too."""
        request.extensions["timeout"] = {"connect": min(CONNECT_TIMEOUT, timeout / 2)}
        request.headers.setdefault("User-Agent", "generation-orchestrator")
        request.headers.setdefault("Accept-Encoding", "identity")
        response = None
        try:
            async with asyncio.timeout(timeout):
                response = await self._transport(request.url).handle_async_request(request)
                body = await _read(response, max_bytes)
        except TimeoutError:
            raise Failure("timeout", f"no answer within {timeout:g} s", lost=True) from None
        except (httpx.HTTPError, aiohttp.ClientError, OSError) as error:
            raise _network_failure(error, request.url, response) from None
        return Reply(response.status_code, response.headers, body)

    async def close(self) -> None:
        for transport in self._transports.values():
            await transport.aclose()

    def _transport(self, url: httpx.URL) -> AiohttpTransport:
        proxy = self._proxies.get(url.scheme)
        if proxy and proxy_bypass(url.netloc.decode()):
            proxy = None
        if proxy not in self._transports:
            self._transports[proxy] = AiohttpTransport(
                limits=_LIMITS, proxy=httpx.Proxy(proxy) if proxy else None
            )
        return self._transports[proxy]


def code_for_status(status: int) -> Code:
    """The class of an error whose body carries no marker."""
    if status in GATEWAY_TIMEOUTS:
        return "timeout"
    return _STATUS_CODES.get(status, "invalid_request" if 400 <= status < 500 else "unavailable")


async def _read(response: httpx.Response, max_bytes: int) -> bytes:
    chunks, size = [], 0
    try:
        _choose_chunk_size(response)
        async for chunk in response.aiter_bytes():
            chunks.append(chunk)
            size += len(chunk)
            if not response.is_success and size > _MAX_ERROR_BYTES:
                break
            if size > max_bytes:
                message = f"the answer is larger than {max_bytes // 1_000_000} MB"
                raise Failure("bad_output", message, billed="maybe")
    finally:
        await response.aclose()
    return b"".join(chunks)


def _choose_chunk_size(response: httpx.Response) -> None:
    """The cap is checked between chunks, so no chunk may inflate far beyond it."""
    encoding = response.headers.get("content-encoding", "identity").lower()
    if encoding == "identity":
        # The transport's 16 kB would take an image through several generators hundreds of times.
        response.stream.CHUNK_SIZE = 4_000_000  # type: ignore[union-attr]
    elif encoding not in ("gzip", "deflate"):
        raise Failure("bad_output", f"the answer has the encoding {encoding!r}", billed="maybe")


def _network_failure(error: Exception, url: httpx.URL, response: httpx.Response | None) -> Failure:
    # The transport calls a dropped connection a ConnectError too. Only the cause tells them apart.
    cause = error.__cause__ if isinstance(error, httpx.HTTPError) else error
    if isinstance(cause, _NEVER_SENT):
        return Failure("unavailable", f"cannot connect to {url.netloc.decode()}: {_reason(cause)}")
    if response is None:
        return Failure("unavailable", "the connection was lost before an answer came", lost=True)
    if response.is_success:
        return Failure("bad_output", "the answer was cut short", lost=True)
    return Failure(code_for_status(response.status_code), f"HTTP {response.status_code}")


def _reason(error: BaseException) -> str:
    inner = getattr(error, "os_error", None)
    if isinstance(inner, ConnectionRefusedError):
        return "connection refused"
    if isinstance(error, TimeoutError):
        return "timed out"
    return str(inner or type(error).__name__)


def _seconds(value: str, unit: float) -> float | None:
    try:
        seconds = float(value) * unit
    except ValueError:
        try:
            seconds = parsedate_to_datetime(value).timestamp() - time.time()
        except ValueError:
            return None
    return seconds if isfinite(seconds) and seconds > 0 else None
