"""The jobs that a worker holds."""

import asyncio
import time
from collections.abc import Mapping
from functools import partial

from orchestrator.db import leases
from orchestrator.domain.lease import Lease
from orchestrator.providers.provider import Provider
from orchestrator.worker.patience import log, until_answered
from orchestrator.worker.peer_run import PeerRun, Unseated
from orchestrator.worker.peers import Seat
from orchestrator.worker.run import Requests, Run
from orchestrator.worker.services import Services
from orchestrator.worker.wake import Wake


class Jobs:
    def __init__(self, services: Services, wake: Wake) -> None:
        self.runs: dict[Run, asyncio.Task[None]] = {}
        self.local_count = 0
        self.observers = services.observers
        self.idle = asyncio.Event()
        self.idle.set()
        self._newest: dict[str, Run] = {}
        self._services = services
        self._wake = wake
        # The ids in notifications, while a claim is on its way.
        self._mentioned: set[str] | None = None
        self._sure_until = 0.0
        self._loading: set[asyncio.Task[dict[str, str]]] = set()

    def __len__(self) -> int:
        return len(self.runs)

    def expect_claim(self, lease: float) -> None:
        self._mentioned = set()
        self._sure_until = time.monotonic() + lease / 2

    def start(self, claimed: leases.Claimed, providers: Mapping[str, Provider]) -> None:
        mentioned, self._mentioned = self._mentioned or set(), None
        if not claimed.leases:
            return
        # A cancel or a watcher may be heard of before the claim's answer, and yet be later than it.
        is_current = claimed.work and mentioned.isdisjoint(claimed.work)
        batch = claimed.work if claimed.work and is_current else self._load(claimed.leases)
        for lease in claimed.leases:
            self._begin(self._new_run(lease, providers[lease.provider]), batch)

    def take_over(self, seats: Mapping[Lease, Seat], provider: Provider) -> None:
        """Go on with the attempts of a peer that has connected again."""
        if seats:
            batch, peers = self._load(list(seats)), self._services.view.peers
            for lease, seat in seats.items():
                if earlier := self._newest.get(lease.id):
                    earlier.lose()
                self._begin(PeerRun(lease, provider, self._services, peers, seat), batch)

    def cancel(self, job_id: str) -> None:
        if run := self._find(job_id):
            run.cancel()

    def replay(self, job_id: str) -> None:
        if run := self._find(job_id):
            run.feed.replay()

    def tasks(self) -> list[asyncio.Task[object]]:
        return [*self.runs.values(), *self._loading]

    def _new_run(self, lease: Lease, provider: Provider) -> Run:
        view = self._services.view
        if not view.for_peers:
            return Run(lease, provider, self._services, self._sure_until)
        if seat := view.peers.seat(lease.provider):
            return PeerRun(lease, provider, self._services, view.peers, seat)
        return Unseated(lease, provider, self._services)

    def _begin(self, run: Run, batch: Requests) -> None:
        self.idle.clear()
        self._newest[run.lease.id] = run
        self.runs[run] = asyncio.create_task(run.run(batch))
        self.runs[run].add_done_callback(partial(self._ended, run))
        self.local_count += run.pool is not None

    def _find(self, job_id: str) -> Run | None:
        if self._mentioned is not None:
            self._mentioned.add(job_id)
        return self._newest.get(job_id)

    def _load(self, claimed: list[Lease]) -> asyncio.Task[dict[str, str]]:
        query = leases.load_work([lease.id for lease in claimed], claimed[0].token)
        batch = asyncio.create_task(until_answered(self._services.link, query, "loading jobs"))
        self._loading.add(batch)
        batch.add_done_callback(self._loading.discard)
        return batch

    def _ended(self, run: Run, task: asyncio.Task[None]) -> None:
        del self.runs[run]
        self.local_count -= run.pool is not None
        if self._newest.get(run.lease.id) is run:
            del self._newest[run.lease.id]
        if not task.cancelled() and (error := task.exception()):
            # Its lease is no longer renewed, so the job will be reclaimed.
            log.error("a run broke", extra={"job_id": run.lease.id}, exc_info=error)
        if not self.runs:
            self.idle.set()
        self._wake.on_room(run.pool.room if run.pool else None)
