"""Puts a worker's parts together for one run, and takes them apart again."""

import asyncio
import os
import secrets
import socket
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from contextlib import suppress
from functools import partial
from typing import Any

from orchestrator.db import channels
from orchestrator.db.link import Link
from orchestrator.domain.errors import DatabaseError
from orchestrator.providers.http import Http
from orchestrator.storage.store import Store
from orchestrator.worker.claimer import Claimer
from orchestrator.worker.group_commit import Writes
from orchestrator.worker.jobs import Jobs
from orchestrator.worker.models import Models
from orchestrator.worker.objects import Objects
from orchestrator.worker.options import Options
from orchestrator.worker.patience import keep_doing, log, wait_for
from orchestrator.worker.peers import Peers
from orchestrator.worker.publisher import Publisher
from orchestrator.worker.services import Services
from orchestrator.worker.upkeep.cancel import Cancel
from orchestrator.worker.upkeep.check_in import CheckIn
from orchestrator.worker.upkeep.deliver import Deliver
from orchestrator.worker.upkeep.expire import Expire
from orchestrator.worker.upkeep.listen import Listen
from orchestrator.worker.upkeep.reclaim import Reclaim
from orchestrator.worker.upkeep.renew import Renew
from orchestrator.worker.upkeep.sweep import Sweep
from orchestrator.worker.upkeep.tidy import Tidy
from orchestrator.worker.upkeep.watch_peers import WatchPeers
from orchestrator.worker.view import View
from orchestrator.worker.wake import Wake

# After the grace period, the time left for results that have arrived to be written.
LAST_WRITES = 5.0
# The time that a worker which is leaving gives to the webhook deliveries that are due.
LAST_DELIVERIES = 10.0
# Less after a single job, since its caller is waiting for the result.
LAST_DELIVERIES_OF_ONE_JOB = 3.0


class Runtime:
    def __init__(self, conninfo: str, store: Store, options: Options, *, for_one_job: bool) -> None:
        self.name = f"{socket.gethostname()}-{os.getpid()}-{secrets.token_hex(2)}"
        self.wake = Wake()
        self._grace = options.grace
        self._time_to_deliver = LAST_DELIVERIES_OF_ONE_JOB if for_one_job else LAST_DELIVERIES
        self._out_of_time = asyncio.Event()
        self._grace_timer: asyncio.TimerHandle | None = None
        self._http = Http()
        self._duties: list[asyncio.Task[object]] = []
        self._links: list[Link] = []

        def link(timeout: float) -> Link:
            self._links.append(Link(conninfo, timeout))
            return self._links[-1]

        # Nothing slow shares a connection with anything that must be prompt.
        claims, results, chores, notifications = link(30), link(30), link(120), link(10)
        renewals = link(options.lease_patience)
        self.errands = link(10)
        self._claims = claims

        self.objects = Objects(store)
        outdated = asyncio.Event()
        self.models = Models(options.local, self.wake, outdated, lazy=for_one_job)
        self.peers = Peers(self.wake, outdated)
        self.view = View(self.errands, self._http, self.models, self.peers, options)
        writes, publisher = Writes(results), Publisher(self.errands)
        self.jobs = Jobs(Services(claims, self.view, self.objects, writes, publisher), self.wake)
        self.claimer = Claimer(self.name, options, claims, self.view, self.jobs, self.objects)
        self.check_in = CheckIn(
            self.name,
            self.claimer.capacity,
            self.errands,
            self.view,
            self.jobs,
            self.objects,
            self.wake,
            outdated,
        )
        self.reclaim = Reclaim(self.errands, self.view, self.jobs, writes, options)
        self.sweep = Sweep(chores, self.objects)
        self._cancel = Cancel(self.errands, self.view)
        self._deliver = Deliver(chores, self._http)
        signals = {
            channels.WORK: self.wake,
            channels.FLEET: outdated,
            channels.UNWANTED: self._cancel.announced,
            channels.WEBHOOKS: self._deliver.changed,
        }
        by_payload: dict[str, Callable[[str], None]] = {
            channels.CANCEL: self.jobs.cancel,
            channels.WATCH: self.jobs.replay,
            channels.DELIVERY: self._deliver.announce,
        }
        self._steps: dict[str, Callable[[], Awaitable[None]]] = {
            each.activity: each.write_next for each in writes.all
        } | {
            "publishing events": publisher.step,
            "cancelling remote jobs": self._cancel.step,
            "following webhooks": self._deliver.step,
            "renewing leases": Renew(renewals, self.jobs, options.lease).step,
            "listening": Listen(notifications, signals, by_payload).step,
            "checking in": self.check_in.step,
            "reclaiming leases": self.reclaim.step,
            "expiring jobs": Expire(chores, self.view).step,
            "deleting objects": self.sweep.step,
            "tidying": Tidy(chores, writes).step,
            "reporting on models": self.check_in.report_models,
            **{
                f"tending {name}": partial(pool.tend, self.models.slots)
                for name, pool in self.models.pools.items()
            },
        }
        if options.for_peers:
            self._steps["watching peers"] = WatchPeers(self.name, self.errands, self.peers).step

    def start_duties(self) -> None:
        self._duties = [asyncio.create_task(keep_doing(*duty)) for duty in self._steps.items()]

    def begin_stop(self) -> None:
        self.wake.set()
        if self._grace is not None:
            self._grace_timer = asyncio.get_running_loop().call_later(self._grace, self.end_grace)

    def end_grace(self) -> None:
        self._out_of_time.set()
        self._claims.hang_up()

    async def finish_jobs(self) -> None:
        """Wait for the jobs in flight, until the grace period ends."""
        await self._within_grace(self._leave())

    async def _within_grace(
        self, work: Coroutine[Any, Any, None], limit: float | None = None
    ) -> None:
        tasks = [asyncio.create_task(work), asyncio.create_task(self._out_of_time.wait())]
        try:
            await asyncio.wait(tasks, timeout=limit, return_when=asyncio.FIRST_COMPLETED)
        finally:
            await _cancel(tasks)

    async def _leave(self) -> None:
        for last_step in (self.claimer.resolve_unanswered, self.check_in.check_out):
            with suppress(DatabaseError):
                await last_step()
        for run in self.jobs.runs:
            run.stop()
        for pool in self.models.pools.values():
            pool.leave()
        if self.jobs:
            log.info("finishing the jobs in flight", extra={"running": len(self.jobs)})
            await self.jobs.idle.wait()

    async def close(self) -> None:
        for run in self.jobs.runs:
            run.interrupt()
        await wait_for(self.jobs.idle, LAST_WRITES)
        # An interrupted `generate` has cancelled its job, and leaves no other worker to say so.
        last_cancels = asyncio.create_task(self._cancel.finish())
        if self._duties and not self._out_of_time.is_set():
            await self._within_grace(self._deliver.finish(), self._time_to_deliver)
        if self._grace_timer:
            self._grace_timer.cancel()
        hand_back = asyncio.create_task(self._deliver.hand_back())
        await asyncio.wait([last_cancels, hand_back], timeout=LAST_WRITES)
        for link in self._links:
            link.hang_up()
        await _cancel([*self.jobs.tasks(), *self._duties, last_cancels, hand_back])
        await _cancel([*self._cancel.under_way.values(), *self._deliver.tasks()])
        await self.models.close()
        for link in self._links:
            await link.close()
        await self._http.close()
        self.objects.close()


async def _cancel(tasks: Iterable[asyncio.Task[object]]) -> None:
    # Repeated, because psycopg turns a cancellation into an error when its connection is dead.
    while pending := [task for task in tasks if task.cancel()]:
        await asyncio.wait(pending, timeout=0.05)
