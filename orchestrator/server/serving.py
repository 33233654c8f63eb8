"""Runs the service on a port."""

import asyncio
import logging
import resource
import socket
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import uvicorn
from starlette.types import ASGIApp

from orchestrator.domain.errors import ConfigError

log = logging.getLogger("orchestrator.server")

# How long a stop waits for the requests in flight. Their jobs go on in any case.
GRACE = 25
# Longer than the minute for which load balancers usually keep an idle connection.
KEEP_ALIVE = 75
_OPEN_FILES = 65_536


class Service:
    """It listens from the moment that it is made. Port 0 is any that is free."""

    def __init__(self, app: ASGIApp, host: str = "127.0.0.1", port: int = 0) -> None:
        config = uvicorn.Config(
            app,
            log_config=None,
            access_log=False,  # A signed link's path is a credential.
            server_header=False,
            timeout_keep_alive=KEEP_ALIVE,
            timeout_graceful_shutdown=GRACE,
        )
        self._server = uvicorn.Server(config)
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
                self._server.should_exit = self._server.force_exit = True
            with suppress(asyncio.CancelledError):
                running.result()


def _allow_many_connections() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _OPEN_FILES if hard == resource.RLIM_INFINITY else min(_OPEN_FILES, hard)
    if soft != resource.RLIM_INFINITY and soft < wanted:
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
