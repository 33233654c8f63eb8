"""A worker's picture of the fleet, and its own part in it."""

import asyncio
from collections.abc import Collection
from typing import NamedTuple

from orchestrator.db import fleet as fleet_queries
from orchestrator.db.link import Link
from orchestrator.providers import secrets
from orchestrator.providers.http import Http
from orchestrator.providers.provider import Provider
from orchestrator.routing import selection
from orchestrator.routing.fleet import LOCAL, REMOTE, Advert, Fleet, LiveProvider, Outage
from orchestrator.routing.lane import NEW, Lane
from orchestrator.routing.snapshot import Snapshot
from orchestrator.routing.waiting import explain_wait
from orchestrator.worker.models import Models
from orchestrator.worker.options import Options
from orchestrator.worker.patience import log
from orchestrator.worker.peers import Peers


class _Built(NamedTuple):
    revision: int
    key_id: str
    provider: Provider


class View:
    """It may lag a moment. The claim checks breakers, limits and provider entries again."""

    def __init__(
        self, link: Link, http: Http, models: Models, peers: Peers, options: Options
    ) -> None:
        self.models = models
        self.peers = peers
        self.for_peers = options.for_peers
        self.fleet = Fleet(routes={}, providers={}, breakers=[], adverts=[])
        self.advert = Advert(routes=options.routes, keys={})
        # The part of it whose jobs are polled, if there is one.
        self.polls: Advert | None = None
        # The providers that this worker can call.
        self.providers: dict[str, Provider] = {}
        self._link = link
        self._http = http
        self._snapshots: dict[int, Snapshot] = {}
        self._built: dict[str, _Built] = {}
        self._problems: dict[str, str] = {}
        self._offers: dict[str, list[selection.Offer]] = {}
        self._refreshing = asyncio.Lock()

    async def refresh(self, lanes: Collection[str] = ()) -> None:
        async with self._refreshing:
            # Snapshots first: one that is newer than the fleet would seem to lack its providers.
            snapshots = await self._fetch({Lane.parse(lane).snapshot_id for lane in lanes})
            fleet = await self._link.run(fleet_queries.read())
            snapshots |= await self._fetch(set(fleet.routes.values()) - snapshots.keys())
            self._snapshots |= snapshots
            self._take_up(fleet.providers)
            self.models.heed(fleet.breakers)
            self.fleet = fleet.model_copy(update={"adverts": [self.advert, *fleet.adverts]})
            self._offers = {}

    async def learn(self, lanes: Collection[str]) -> None:
        """Load the snapshots behind these lanes, where they are new."""
        if any(Lane.parse(lane).snapshot_id not in self._snapshots for lane in lanes):
            await self.refresh(lanes)

    def snapshot(self, lane: str) -> Snapshot:
        return self._snapshots[Lane.parse(lane).snapshot_id]

    def serves(self, lane: str) -> bool:
        return self.advert.serves(self.snapshot(lane).route)

    def first_lanes(self) -> set[str]:
        """Where most jobs start. Offering to these unasked saves an idle worker a round trip."""
        return {
            str(Lane(snapshot_id, NEW * len(self._snapshots[snapshot_id].members)))
            for snapshot_id in self.fleet.routes.values()
        }

    def offers(self, lane: str) -> list[selection.Offer]:
        if lane not in self._offers:
            keys = self.advert.keys if self.serves(lane) else {}
            self._offers[lane] = selection.offers(
                Lane.parse(lane), self.snapshot(lane), self.fleet, keys
            )
        return self._offers[lane]

    def outages(self, lane: str) -> list[Outage]:
        return self.fleet.outages(Lane.parse(lane), self.snapshot(lane))

    def explain_wait(self, lane: str, *, quoting: bool = True) -> str:
        return explain_wait(Lane.parse(lane), self.snapshot(lane), self.fleet, quoting=quoting)

    def can_be_resumed(self, lane: str, member: int) -> bool:
        """Whether any worker serves the route and the provider of a polled job."""
        snapshot = self.snapshot(lane)
        provider = snapshot.members[member].provider
        return any(a.serves(snapshot.route) and provider in a.keys for a in self.fleet.adverts)

    def removed_providers(self, lane: str) -> list[str]:
        """The lane's providers if every one of them was removed, and otherwise none."""
        members = self.snapshot(lane).members
        names = {members[index].provider for index in Lane.parse(lane).usable}
        return sorted(names) if names.isdisjoint(self.fleet.providers) else []

    async def _fetch(self, ids: set[int]) -> dict[int, Snapshot]:
        missing = ids - self._snapshots.keys()
        return await self._link.run(fleet_queries.snapshots(missing)) if missing else {}

    def _take_up(self, entries: dict[str, LiveProvider]) -> None:
        self.providers = {}
        for name, entry in entries.items():
            kind = entry.config["kind"]
            if (kind == REMOTE) != self.for_peers or (
                kind == LOCAL and name not in self.models.pools
            ):
                continue
            try:
                self.providers[name] = self._provider(name, entry)
            except Exception as problem:  # One bad entry must not stop the work of the others.
                if self._problems.get(name) != str(problem):
                    self._problems[name] = str(problem)
                    fields = {"provider": name, "why": str(problem)}
                    log.warning("cannot call a provider", extra=fields)
        self.models.take_up(self.providers)
        self.peers.take_up(self.providers)
        hosts = self.peers if self.for_peers else self.models
        loading, problems = hosts.loading, hosts.problems
        keys = {name: self._built[name].key_id for name in self.providers if name not in problems}
        self.advert = Advert(
            routes=self.advert.routes, keys=keys, loading=loading, problems=problems
        )
        polled = {name: keys[name] for name, each in self.providers.items() if each.is_polled}
        self.polls = Advert(routes=self.advert.routes, keys=polled) if polled else None

    def _provider(self, name: str, entry: LiveProvider) -> Provider:
        key = secrets.read_key(entry.config)
        key_id = secrets.key_id(name, key)
        built = self._built.get(name)
        if built is None or (built.revision, built.key_id) != (entry.revision, key_id):
            scrubber = built.provider.scrubber if built else None
            pool = self.models.pools.get(name) if entry.config["kind"] == LOCAL else None
            provider = Provider(entry.config, key, self._http, scrubber, pool)
            built = _Built(entry.revision, key_id, provider)
            self._built[name] = built
        return built.provider
