"""Takes over the leases of dead workers, and sends their jobs on."""

import asyncio
from uuid import uuid4

from orchestrator.db import leases
from orchestrator.db.link import Link
from orchestrator.domain.errors import DatabaseError
from orchestrator.domain.failure import Failure
from orchestrator.domain.lease import Lease
from orchestrator.worker import outcome
from orchestrator.worker.jobs import Jobs
from orchestrator.worker.options import Options
from orchestrator.worker.run import log_settlement
from orchestrator.worker.settler import Settler
from orchestrator.worker.view import View

EVERY = 0.4


class Reclaim:
    def __init__(
        self, link: Link, view: View, jobs: Jobs, settler: Settler, options: Options
    ) -> None:
        self._link = link
        self._view = view
        self._jobs = jobs
        self._settler = settler
        self._options = options
        self._last: leases.Taken | None = None
        self.reconnected = False

    async def step(self) -> None:
        await self.reclaim()
        await asyncio.sleep(EVERY)

    async def reclaim(self) -> None:
        held = [run.lease.id for run in self._jobs.runs]
        query = leases.take_expired(
            str(uuid4()), self._options.period, held, self._last, self.reconnected
        )
        try:
            taken = self._last = await self._link.run(query)
        except DatabaseError:
            self.reconnected = True
            raise
        self.reconnected = False
        await self._view.learn({lease.lane for lease in taken.leases})
        await asyncio.gather(*map(self._send_on, taken.leases))

    async def _send_on(self, lease: Lease) -> None:
        failure = Failure("worker_lost", "its worker stopped renewing the lease", lost=True)
        snapshot = self._view.snapshot(lease.lane)
        settlement = outcome.failed(lease, failure, snapshot, self._view.fleet)
        if await self._settler.settle(settlement):
            log_settlement(lease, settlement)
