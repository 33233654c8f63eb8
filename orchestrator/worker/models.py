"""The local providers that a worker serves."""

import asyncio
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from orchestrator.domain.errors import ConfigError, unknown_name
from orchestrator.providers.local.entry import LocalEntry
from orchestrator.providers.local.pool import Pool
from orchestrator.providers.local.slot import Slot
from orchestrator.providers.provider import Provider
from orchestrator.routing.fleet import LOCAL, Breaker, LiveProvider
from orchestrator.routing.selection import Offer
from orchestrator.worker.wake import Wake


class Models:
    def __init__(
        self, names: Collection[str], wake: Wake, outdated: asyncio.Event, *, lazy: bool
    ) -> None:
        """`wake` is set when there is room for jobs, and `outdated` when the advert changes."""
        self.pools = {name: Pool(name, self._changed, lazy=lazy) for name in names}
        # Set when there may be news for `status`.
        self.active = asyncio.Event()
        self._outdated = outdated
        self._wake = wake
        self._open: set[tuple[str, str]] = set()
        self._rooms: dict[str, int] = {}
        self._states: list[tuple[bool, str | None]] = []

    @property
    def problems(self) -> dict[str, str]:
        return {
            name: f"its model cannot be loaded ({problem})"
            for name, pool in self.pools.items()
            if (problem := pool.crew.problem)
        }

    @property
    def loading(self) -> list[str]:
        return [
            name
            for name, pool in self.pools.items()
            if not pool.crew.ready and not pool.crew.problem
        ]

    @property
    def most_requests(self) -> int:
        return sum(pool.most_requests for pool in self.pools.values())

    def check_names(self, entries: Mapping[str, LiveProvider]) -> None:
        """Refuse a misspelt name. With no providers at all, the routes file is still to come."""
        local = [name for name, entry in entries.items() if entry.config["kind"] == LOCAL]
        for name in self.pools:
            if entries and name not in local:
                raise ConfigError(unknown_name("local provider", name, local))

    def take_up(self, providers: Mapping[str, Provider]) -> None:
        for name, pool in self.pools.items():
            entry = providers[name].entry if name in providers else None
            wanted = entry if isinstance(entry, LocalEntry) and entry.enabled else None
            if wanted is not pool.entry:
                pool.configure(wanted)

    def heed(self, breakers: Iterable[Breaker]) -> None:
        """Open means no calls, also for what was claimed before it opened."""
        now_open = {(b.provider, b.model) for b in breakers if b.probe_in is not None}
        for provider, model in now_open - self._open:
            if provider in self.pools:
                self.pools[provider].withdraw(model, "its breaker opened")
        self._open = now_open

    def rooms(self) -> dict[str, int]:
        return {name: pool.room() for name, pool in self.pools.items()}

    def after_claim(self, offers: Iterable[Offer], *, any_left: bool) -> None:
        """`offers` are those for the lanes in which the claim saw jobs."""
        if self.pools:
            wanted = {choice.provider for offer in offers for choice in offer.choices}
            for name, pool in self.pools.items():
                pool.note_demand(name in wanted, any_left=any_left)
            self._rooms = self.rooms()

    def slots(self) -> list[Slot]:
        return [slot for pool in self.pools.values() for slot in pool.crew.slots]

    def report(self) -> dict[str, list[dict[str, Any]]]:
        return {name: pool.report() for name, pool in self.pools.items()}

    async def close(self) -> None:
        await asyncio.gather(*(pool.close() for pool in self.pools.values()))

    def _changed(self) -> None:
        self.active.set()
        states = [(bool(pool.crew.ready), pool.crew.problem) for pool in self.pools.values()]
        if states != self._states:
            self._states = states
            self._outdated.set()
        before, self._rooms = self._rooms, self.rooms()
        for name, pool in self.pools.items():
            if self._rooms[name] > before.get(name, 0):
                self._wake.on_room(pool.room)
