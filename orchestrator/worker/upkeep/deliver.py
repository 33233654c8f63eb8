"""Keeps an `Endpoint` at work for each webhook whose secret this worker has."""

import asyncio
import os
import time
from collections.abc import Awaitable, Iterable
from contextlib import suppress
from typing import Any

from orchestrator.db import webhooks
from orchestrator.db.link import Link
from orchestrator.domain.errors import ConfigError, DatabaseError
from orchestrator.providers.http import Http
from orchestrator.routing import signing
from orchestrator.worker.endpoint import Endpoint
from orchestrator.worker.patience import keep_doing, log, wait_for

EVERY = 10.0
TIDY_EVERY = 60.0


class Deliver:
    def __init__(self, link: Link, http: Http) -> None:
        self.changed = asyncio.Event()
        self._link = link
        self._http = http
        self._entries: dict[str, dict[str, Any]] | None = None
        self._endpoints: dict[str, Endpoint] = {}
        self._loops: dict[str, asyncio.Task[object]] = {}
        self._tidied_at = time.monotonic()

    def announce(self, name: str) -> None:
        if endpoint := self._endpoints.get(name):
            endpoint.announce()

    async def step(self) -> None:
        self.changed.clear()
        await self._refresh()
        if time.monotonic() - self._tidied_at > TIDY_EVERY:
            self._tidied_at = time.monotonic()
            await self._link.run(webhooks.tidy())
        await wait_for(self.changed, EVERY)

    async def finish(self) -> None:
        """Make the deliveries that are due, for a worker that is about to leave."""
        if self._entries is None:
            with suppress(DatabaseError):
                await self._refresh()
        await _all(endpoint.finish() for endpoint in self._endpoints.values())

    async def hand_back(self) -> None:
        await _all(endpoint.hand_back() for endpoint in self._endpoints.values())

    def tasks(self) -> list[asyncio.Task[object]]:
        sending = (task for endpoint in self._endpoints.values() for task in endpoint.sending)
        return [*self._loops.values(), *sending]

    async def _refresh(self) -> None:
        entries = await self._link.run(webhooks.entries())
        before, self._entries = self._entries or {}, entries
        for endpoint in self._endpoints.values():
            endpoint.retire()
        for name, entry in entries.items():
            try:
                keys = signing.read_keys(entry["secret_env"], os.environ)
            except ConfigError as problem:
                if entry != before.get(name):
                    fields = {"webhook": name, "why": str(problem)}
                    log.warning("cannot deliver to a webhook", extra=fields)
            else:
                self._endpoint(name).take_up(entry, keys)

    def _endpoint(self, name: str) -> Endpoint:
        if name not in self._endpoints:
            endpoint = self._endpoints[name] = Endpoint(name, self._link, self._http)
            self._loops[name] = asyncio.create_task(
                keep_doing(f"delivering to {name}", endpoint.step)
            )
        return self._endpoints[name]


async def _all(steps: Iterable[Awaitable[None]]) -> None:
    """Where the database is out of reach, the leases run out and another worker takes over."""
    for error in await asyncio.gather(*steps, return_exceptions=True):
        if isinstance(error, Exception) and not isinstance(error, DatabaseError):
            raise error
