"""Claims as many jobs as the worker can start now."""

import asyncio
import time
from uuid import uuid4

from orchestrator.db import leases
from orchestrator.db.link import Link
from orchestrator.providers.provider import Provider
from orchestrator.worker.capacity import Capacity
from orchestrator.worker.jobs import Jobs
from orchestrator.worker.objects import Objects
from orchestrator.worker.options import Options
from orchestrator.worker.view import View

# The answer must fit in a socket's buffer, or a frozen worker would hold the claim's lock.
# At this size small requests come with it too, which saves a round trip.
MAX_BATCH = 64
IDLE_POLL = 1.0
# A limit, a pause or a back-off ends with no notification.
BLOCKED_POLL = 0.1
SLOW_CLAIM = 0.02


class Claimer:
    def __init__(
        self, name: str, options: Options, link: Link, view: View, jobs: Jobs, objects: Objects
    ) -> None:
        self.last_claimed: str | None = None
        # Whether queued jobs may be waiting for room.
        self.left_jobs = True
        self.capacity = Capacity(options.concurrency, view, jobs)
        self._name = name
        self._options = options
        self._link = link
        self._view = view
        self._jobs = jobs
        self._objects = objects
        self._lanes: set[str] = set()
        self._unanswered: str | None = None
        self._providers: dict[str, Provider] = {}

    async def claim(self, only_job: str | None = None, most: int = MAX_BATCH) -> float:
        """Start what can be started. Returns the seconds until it is worth trying again."""
        self.left_jobs = True
        await self.resolve_unanswered()
        await self._objects.prove_writable()
        slots = min(most, self.capacity.slots)
        if slots <= 0 or not self._objects.writable:
            return BLOCKED_POLL

        offered = self._lanes | self._view.first_lanes()
        started = time.monotonic()
        claimed = await self._send(offered, slots, only_job)
        took = time.monotonic() - started
        await self._view.learn(claimed.lanes)
        self._lanes = set(claimed.lanes)
        self.left_jobs = claimed.any_left or claimed.due_soon
        offers = [offer for lane in self._lanes for offer in self._view.offers(lane)]
        self._view.models.after_claim(offers, any_left=claimed.any_left)

        if len(claimed.leases) >= slots or claimed.again or not self._lanes <= offered:
            return 0
        if not claimed.leases and took > SLOW_CLAIM:
            await asyncio.sleep(min(took * 3, IDLE_POLL))  # Other workers need the lock too.
        blocked = claimed.any_left and offers
        return BLOCKED_POLL if blocked or claimed.due_soon else IDLE_POLL

    async def resolve_unanswered(self) -> None:
        """Run the jobs of a claim whose answer was lost, or they would each spend an attempt.

        It takes no new job under that token, which may name the folder of a lease that has died.
        """
        if self._unanswered:
            await self._send(set(), 0, None)

    async def _send(self, lanes: set[str], slots: int, only_job: str | None) -> leases.Claimed:
        repeated = self._unanswered is not None
        self._unanswered = self._unanswered or str(uuid4())
        # Kept with the offers, so that a lease finds its provider even if it is removed meanwhile.
        self._providers = (self._providers if repeated else {}) | self._view.providers
        request = leases.Claim(
            worker=self._name,
            token=self._unanswered,
            period=self._options.period,
            slots=slots,
            offers={lane: offers for lane in lanes if (offers := self._view.offers(lane))},
            only_job=only_job,
            repeated=repeated,
            polls=self._view.polls if self.capacity.remote_room > 0 else None,
            rooms=self.capacity.rooms(),
        )
        self._jobs.expect_claim(self._options.lease)
        claimed = await self._link.run(leases.claim(request), self._options.lease_patience)
        # A resumed job may be on a route that has changed since.
        await self._view.learn({lease.lane for lease in claimed.leases if lease.polled})
        self._unanswered = None
        self._jobs.start(claimed, self._providers)
        if claimed.leases:
            self.last_claimed = claimed.leases[-1].id
        return claimed
