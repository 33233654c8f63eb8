"""Runs the service on a port."""

import asyncio
import logging
import resource
import socket
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import uvicorn
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from orchestrator.domain.errors import ConfigError
from orchestrator.providers.remote.wire import MAX_FRAME_BYTES
from orchestrator.server.errors import HttpError

log = logging.getLogger("orchestrator.server")

# How long a stop waits for the requests in flight. Their jobs go on in any case.
GRACE = 25
# Longer than the minute for which load balancers usually keep an idle connection.
KEEP_ALIVE = 75
MAX_HEAD_BYTES = 100_000
_OPEN_FILES = 65_536


class Service:
    """It listens from the moment that it is made. Port 0 is any that is free."""

    def __init__(self, app: ASGIApp, host: str = "127.0.0.1", port: int = 0) -> None:
        config = uvicorn.Config(
            _with_a_last_word(app),
            http=_WithCappedHeads,
            log_config=None,
            access_log=False,  # A signed link's path is a credential.
            server_header=False,
            ws_max_size=MAX_FRAME_BYTES,
            # Peers have pings of their own, and send images, which do not compress.
            ws_ping_interval=None,
            ws_per_message_deflate=False,
            timeout_keep_alive=KEEP_ALIVE,
            timeout_graceful_shutdown=GRACE,
        )
        self._server = uvicorn.Server(config)
        if not host:  # An unset variable must not open the port to everyone.
            raise ConfigError("the host is empty; 0.0.0.0 is every address")
        is_v6 = ":" in host
        try:
            family = socket.AF_INET6 if is_v6 else socket.AF_INET
            self._socket = socket.create_server((host, port), family=family, backlog=config.backlog)
        except (OSError, OverflowError) as error:
            raise ConfigError(f"cannot listen on {host}, port {port}: {error}") from None
        self.url = f"http://{f'[{host}]' if is_v6 else host}:{self._socket.getsockname()[1]}"

    def run(self) -> None:
        """Until SIGTERM or SIGINT."""
        _allow_many_connections()
        log.info("listening", extra={"url": self.url})
        with suppress(KeyboardInterrupt):  # Uvicorn raises the signal again once it has stopped.
            self._server.run([self._socket])

    @contextmanager
    def in_background(self) -> Iterator[str]:
        """Gives its URL. At the end it drops the requests in flight."""
        with ThreadPoolExecutor(1, "orchestrator-serve") as thread:
            running = thread.submit(self.run)
            try:
                yield self.url
            finally:
                self._server.config.timeout_graceful_shutdown = 0
                self._server.should_exit = True
            running.result()


class _WithCappedHeads(HttpToolsProtocol):
    """Uvicorn would gather a path, headers or trailers without end, before any key is checked."""

    _gathered = 0

    def data_received(self, data: bytes) -> None:
        self._gathered += len(data)
        super().data_received(data)
        if self._gathered > MAX_HEAD_BYTES and not self.transport.is_closing():
            self.send_400_response(f"the path and headers are larger than {MAX_HEAD_BYTES:,} bytes")

    def on_headers_complete(self) -> None:
        self._gathered = 0
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._gathered = 0
        super().on_body(body)


def _with_a_last_word(app: ASGIApp) -> ASGIApp:
    """Uvicorn would answer the requests that outlast its grace with a bare 500, and a traceback."""

    async def wrapped(scope: Scope, receive: Receive, send: Send) -> None:
        has_begun = scope["type"] != "http"

        async def noting(message: Message) -> None:
            nonlocal has_begun
            has_begun = True
            await send(message)

        try:
            await app(scope, receive, noting)
        except asyncio.CancelledError:
            if not has_begun:
                error = HttpError(503, "unavailable", "the server is stopping; ask again")
                await error.response()(scope, receive, send)

    return wrapped


def _allow_many_connections() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _OPEN_FILES if hard == resource.RLIM_INFINITY else min(_OPEN_FILES, hard)
    if soft != resource.RLIM_INFINITY and soft < wanted:
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
