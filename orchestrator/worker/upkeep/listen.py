"""Passes the database's notifications on to the parts of the worker that wait for them."""

import asyncio
from collections.abc import Callable, Mapping

from orchestrator.db import channels
from orchestrator.db.link import Link

# LISTEN is repeated this often, which finds a connection that has died silently.
RELISTEN_EVERY = 10.0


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

    async def step(self) -> None:
        await self._link.run(channels.listen(*self._signals, *self._by_payload))
        for signal in self._signals.values():
            signal.set()  # Something may have been missed before this.
        async for notification in self._link.notifications(RELISTEN_EVERY):
            if notification.channel in self._signals:
                self._signals[notification.channel].set()
            else:
                self._by_payload[notification.channel](notification.payload)
