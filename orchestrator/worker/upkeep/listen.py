"""Passes the database's notifications on to the parts of the worker that wait for them."""

import asyncio
from collections.abc import Callable, Mapping

from orchestrator.db import channels
from orchestrator.db.link import Link
from orchestrator.domain.errors import DatabaseError
from orchestrator.worker.patience import log

# Where no notification can arrive, the claim loop is woken this often.
WAKE_EVERY = 0.2


class Listen:
    def __init__(
        self,
        link: Link,
        signals: Mapping[str, asyncio.Event],
        by_payload: Mapping[str, Callable[[str], None]],
    ) -> None:
        """For each channel, an event to set, or what to call with the payload."""
        self._link = link
        self._signals = signals
        self._by_payload = by_payload
        self._can_listen: bool | None = None

    async def step(self) -> None:
        if self._can_listen is None:
            self._can_listen = await self._link.can_listen()
            if not self._can_listen:
                log.info("polling, since a pooler in transaction mode passes no notifications on")
        if not self._can_listen:
            self._signals[channels.WORK].set()
            await asyncio.sleep(WAKE_EVERY)
            return
        try:
            await self._listen()
        except DatabaseError:
            self._can_listen = None  # Something else may answer at that address now.
            raise

    async def _listen(self) -> None:
        await self._link.run(channels.listen(*self._signals, *self._by_payload))
        for signal in self._signals.values():
            signal.set()  # Something may have been missed before this.
        async for notification in self._link.notifications(channels.RELISTEN_EVERY):
            if notification.channel in self._signals:
                self._signals[notification.channel].set()
            else:
                self._by_payload[notification.channel](notification.payload)
