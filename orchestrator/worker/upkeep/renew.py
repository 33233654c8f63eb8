"""Keeps this worker's leases alive, and stops the runs whose leases are gone."""

import asyncio

from orchestrator.db import leases
from orchestrator.db.link import Link
from orchestrator.worker.jobs import Jobs


class Renew:
    def __init__(self, link: Link, jobs: Jobs, lease: float) -> None:
        self._link = link
        self._jobs = jobs
        self._lease = lease

    async def step(self) -> None:
        if runs := list(self._jobs.runs):
            for index in await self._link.run(leases.renew([run.lease for run in runs])):
                runs[index].lose()
        await asyncio.sleep(self._lease / 4)
