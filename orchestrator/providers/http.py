"""Sends one HTTP request, once, and tells whether a failure came before or after sending."""

import asyncio
import json
import ssl
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator, Callable, Mapping
from contextlib import AbstractAsyncContextManager, aclosing, closing
from dataclasses import dataclass
from datetime import UTC
from email.utils import parsedate_to_datetime
from functools import cached_property, lru_cache
from math import isfinite
from typing import Any, NamedTuple
from urllib.request import getproxies, proxy_bypass

import aiohttp
import httpx
import yarl
from httpx_sse import EventSource
from pydantic_core import from_json

from orchestrator.domain import clock
from orchestrator.domain.failure import Code, Failure
from orchestrator.providers.spool import Spool

CONNECT_TIMEOUT = 10.0
# Shorter than servers' usual five seconds. A request sent on a connection that the server is
# just closing would be an attempt with an unknown outcome.
KEEP_ALIVE = 4.0
# For all of the answers that are arriving. Beyond it, large ones go to disk until they are whole.
MOST_ARRIVING_BYTES, SMALL_BYTES = 64_000_000, 200_000
HEADERS = {"user-agent": "generation-orchestrator", "accept-encoding": "identity"}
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


# Given the data of each event of a stream. True says that it was the last.
OnEvent = Callable[[str], bool | None]


class NotListening(Failure):
    """The machine is there, and no server runs on that port."""


class Request(NamedTuple):
    method: str
    url: httpx.URL
    headers: Mapping[str, str]
    body: bytes = b""
    # The name that the certificate must have, where the URL holds an address.
    server_name: str | None = None


@dataclass(frozen=True, slots=True)
class Reply:
    status: int
    # Names are in lower case.
    headers: Mapping[str, str]
    body: bytes
    # Its events were handed over as they came, and `body` is empty.
    streamed: bool = False

    @property
    def ok(self) -> bool:
        return _is_success(self.status)

    def json(self) -> Any:
        """The parsed body, or None where it is not JSON."""
        return parse_json(self.body)

    def named_wait(self) -> float | None:
        """The seconds that the headers ask us to wait."""
        sent_at = self.headers.get("date", "")
        for name, unit in (("retry-after-ms", 0.001), ("retry-after", 1)):
            if (wait := seconds(self.headers.get(name, ""), unit, sent_at)) is not None:
                return wait
        return None


class Http:
    """Follows no redirect and keeps no cookie, so credentials go only where they are put."""

    def __init__(self) -> None:
        self._session: aiohttp.ClientSession | None = None
        self._proxies = getproxies()
        self._arriving = 0

    async def send(
        self,
        request: Request,
        timeout: float,
        max_bytes: int,
        on_head: Callable[[Mapping[str, str]], None] | None = None,
        on_event: OnEvent | None = None,
    ) -> Reply:
        """`timeout` bounds the whole exchange, so that a dripping answer ends too."""
        status = None
        try:
            async with asyncio.timeout(timeout), self._open(request, timeout) as response:
                status = response.status
                headers = _headers_of(response)
                if on_head:
                    on_head(headers)
                chunks = _capped(_decoded(response, headers), max_bytes, status)
                is_stream = headers.get("content-type", "").startswith("text/event-stream")
                async with aclosing(chunks):
                    if on_event and is_stream and _is_success(status):
                        await _hand_over_events(chunks, on_event)
                        return Reply(status, headers, b"", streamed=True)
                    return Reply(status, headers, await self._gather(chunks))
        except (aiohttp.ClientError, httpx.HTTPError, OSError) as error:
            if isinstance(error, TimeoutError) and not isinstance(error, _NEVER_SENT):
                raise Failure("timeout", f"no answer within {timeout:g} s", lost=True) from None
            raise _network_failure(error, request.url, status) from None

    async def close(self) -> None:
        if self._session:
            await self._session.close()

    def _open(
        self, request: Request, timeout: float
    ) -> AbstractAsyncContextManager[aiohttp.ClientResponse]:
        self._session = self._session or _new_session()
        url = _parsed(str(request.url))
        return self._session.request(
            request.method,
            url,
            headers=request.headers,
            data=request.body or None,
            allow_redirects=False,
            timeout=_connect_within(min(CONNECT_TIMEOUT, timeout / 2)),
            ssl=self._trust if url.scheme == "https" else True,
            server_hostname=request.server_name,
            proxy=self._proxy_for(request.url) if self._proxies else None,
        )

    def _proxy_for(self, url: httpx.URL) -> yarl.URL | None:
        proxy = self._proxies.get(url.scheme)
        return None if not proxy or proxy_bypass(url.netloc.decode()) else _proxy_url(proxy)

    @cached_property
    def _trust(self) -> ssl.SSLContext:
        return httpx.create_ssl_context()

    async def _gather(self, chunks: AsyncIterator[bytes]) -> bytes:
        with closing(Spool()) as spool:
            try:
                async for chunk in chunks:
                    self._arriving -= spool.in_memory
                    spool.add(chunk)
                    if self._arriving > MOST_ARRIVING_BYTES and spool.in_memory > SMALL_BYTES:
                        spool.spill()
                    self._arriving += spool.in_memory
                return spool.read()
            finally:
                self._arriving -= spool.in_memory


def code_for_status(status: int) -> Code:
    """The class of an error whose body carries no marker."""
    if status in GATEWAY_TIMEOUTS:
        return "timeout"
    return _STATUS_CODES.get(status, "invalid_request" if 400 <= status < 500 else "unavailable")


def parse_json(text: str | bytes) -> Any:
    """None where it is not JSON."""
    try:
        return from_json(text, cache_strings="keys")
    except ValueError:
        pass
    # The quick parser refuses half an emoji, which a text cut at its limit can end with.
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return None


def cut_short() -> Failure:
    return Failure("bad_output", "the answer was cut short", lost=True)


def _is_success(status: int) -> bool:
    return 200 <= status < 300


def _new_session() -> aiohttp.ClientSession:
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=KEEP_ALIVE),
        cookie_jar=aiohttp.DummyCookieJar(),
        skip_auto_headers=("User-Agent", "Accept", "Accept-Encoding", "Content-Type"),
        auto_decompress=False,
    )


@lru_cache(maxsize=256)
def _parsed(url: str) -> yarl.URL:
    return yarl.URL(url, encoded=True)


@lru_cache(maxsize=256)
def _connect_within(seconds: float) -> aiohttp.ClientTimeout:
    return aiohttp.ClientTimeout(connect=seconds)


def _proxy_url(proxy: str) -> yarl.URL:
    """aiohttp sends credentials in Latin-1, so each byte of their UTF-8 is given as a character."""
    url = yarl.URL(proxy)
    user, password = (part and part.encode().decode("latin-1") for part in (url.user, url.password))
    return url.with_user(user).with_password(password) if user else url


def _headers_of(response: aiohttp.ClientResponse) -> dict[str, str]:
    headers = {name.lower(): value for name, value in response.headers.items()}
    if len(headers) == len(response.headers) and all(map(str.isascii, headers.values())):
        return headers
    return dict(httpx.Headers(response.raw_headers).items())  # Slower, but it joins and decodes.


def _decoded(response: aiohttp.ClientResponse, headers: Mapping[str, str]) -> AsyncIterable[bytes]:
    """The cap is checked between chunks, so no chunk may inflate far beyond it."""
    encoding = headers.get("content-encoding", "identity").lower()
    if encoding == "identity":
        return response.content.iter_any()
    if encoding not in ("gzip", "deflate"):
        raise Failure("bad_output", f"the answer has the encoding {encoding!r}", billed="maybe")
    small_chunks = response.content.iter_chunked(16_000)
    return httpx.Response(
        200, headers={"content-encoding": encoding}, content=small_chunks
    ).aiter_bytes()


async def _capped(
    chunks: AsyncIterable[bytes], max_bytes: int, status: int
) -> AsyncGenerator[bytes, None]:
    size = 0
    async for chunk in chunks:
        size += len(chunk)
        if size > max_bytes and _is_success(status):
            message = f"the answer is larger than {max_bytes // 1_000_000} MB"
            raise Failure("bad_output", message, billed="maybe")
        yield chunk
        if size > _MAX_ERROR_BYTES and not _is_success(status):
            return


async def _hand_over_events(chunks: AsyncIterator[bytes], on_event: OnEvent) -> None:
    stream = httpx.Response(200, headers={"content-type": "text/event-stream"}, content=chunks)
    async with aclosing(EventSource(stream).aiter_sse()) as events:
        async for event in events:
            if event.data and on_event(event.data):
                return


def _network_failure(cause: Exception, url: httpx.URL, status: int | None) -> Failure:
    if isinstance(cause, _NEVER_SENT):
        where = f"cannot connect to {url.netloc.decode()}"
        inner = getattr(cause, "os_error", None)
        if isinstance(inner, ConnectionRefusedError):
            return NotListening("unavailable", f"{where}: connection refused")
        reason = "timed out" if isinstance(cause, TimeoutError) else inner or type(cause).__name__
        return Failure("unavailable", f"{where}: {reason}")
    if status is None:
        return Failure("unavailable", "the connection was lost before an answer came", lost=True)
    if _is_success(status):
        return cut_short()
    return Failure(code_for_status(status), f"HTTP {status}")


def seconds(value: str, unit: float = 1, sent_at: str = "") -> float | None:
    """A wait, from a number, or from a date by its sender's clock. None for anything else."""
    try:
        wait = float(value) * unit
    except ValueError:
        if (until := _timestamp(value)) is None:
            return None
        wait = until - (_timestamp(sent_at) or clock.timestamp())
    return wait if isfinite(wait) and wait > 0 else None


def _timestamp(date: str) -> float | None:
    try:
        moment = parsedate_to_datetime(date)
    except (ValueError, OverflowError):
        return None
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
