"""One attempt at one job, for as long as this worker holds its lease."""

import asyncio
import logging
import time
from collections.abc import Awaitable
from functools import partial
from math import inf
from typing import cast

from orchestrator.db.connection import DataRefused
from orchestrator.domain.failure import Failure
from orchestrator.domain.lease import HandedBack, Lease, Settlement, Work
from orchestrator.providers import parts
from orchestrator.providers.call import Answer, Call, Receipt
from orchestrator.providers.feed import Feed
from orchestrator.providers.provider import Provider
from orchestrator.providers.purchase import Purchase
from orchestrator.worker import outcome
from orchestrator.worker.attempt_files import AttemptFiles
from orchestrator.worker.hold import Hold
from orchestrator.worker.interruption import Interrupted
from orchestrator.worker.observer import OnEnd
from orchestrator.worker.patience import log
from orchestrator.worker.services import Services

# Those of a whole claim, as JSON by the job's id.
Requests = dict[str, str] | Awaitable[dict[str, str]]


class LeaseLost(Exception):
    """The job was cancelled, or another worker has it."""


class LeftRunning(Exception):
    """The job runs on at its provider, for another worker to poll."""


class Run:
    """Its parts hold no reference back to it, so its images are freed the moment that it ends."""

    def __init__(
        self, lease: Lease, provider: Provider, services: Services, sure_until: float = inf
    ) -> None:
        """Until `sure_until`, by `time.monotonic`, nobody can have taken the lease."""
        self.lease = lease
        self._sure_until = sure_until
        self.feed = Feed(provider.scrubber, partial(services.publisher.has_news, lease))
        self._services = services
        self._snapshot = services.view.snapshot(lease.lane)
        self._hold = Hold(lease, provider, services)
        self._files = AttemptFiles(lease, services.objects)
        self._purchase: Purchase | None = None
        self._receipt = Receipt()
        # Set where the attempt began before this run did.
        self._began = time.monotonic() - lease.polled.age if lease.polled else None
        self._latency_ms: int | None = None
        self._work: Work | None = None
        self._on_end: list[OnEnd] = []
        self._lost = self._cancelled = False
        self.pool = provider.pool
        if self.pool:
            self.pool.expected.add(self._hold)

    async def run(self, batch: Requests) -> None:
        ending, recorded = "abandoned", None
        try:
            recorded = await self._record(await self._attempt(batch))
        except LeftRunning:
            ending = "handed_back"
            left = HandedBack(self.lease, self._hold.useless_key)
            if await self._services.writes.handed_back.write(left):
                log.info("handed back", extra={"job_id": self.lease.id})
        except LeaseLost:
            ending = "cancelled" if self._cancelled else "lease_lost"
            log.info("discarded: cancelled, or the lease was lost", extra={"job_id": self.lease.id})
            if self._hold.provider().entry.max_concurrency:
                await self._services.writes.hung_up.write(self.lease.id)
        else:
            ending = recorded.outcome
            log_settlement(self.lease, recorded)
            if recorded.status == "succeeded":
                return
        finally:
            for on_end in self._on_end or self._tell_observers():
                on_end(ending, recorded)
        # The database has said that this lease will never name them.
        await self._files.delete_outputs()

    def lose(self) -> None:
        self._lost, self._files.wanted = True, False
        self.interrupt()

    def cancel(self) -> None:
        self._cancelled = True
        self.lose()

    def stop(self) -> None:
        """Hand the job back as soon as that loses nothing, which is once it is only polled."""
        self._hold.try_to_leave = self.stop
        if self._hold.has_remote_jobs and (not self._purchase or self._purchase.only_polls):
            self.interrupt()

    def interrupt(self) -> None:
        """Give up the call. A result that has already arrived is still stored."""
        self._hold.interruption.fire()

    def _tell_observers(self) -> list[OnEnd]:
        observers = self._services.observers
        return [each.begin(self.lease, self._snapshot, self._work) for each in observers]

    async def _attempt(self, batch: Requests) -> Settlement:
        try:
            answer = await self._answer(batch)
            work = self._work
            assert work and self._purchase
            self._purchase.let_go_of_images()
            made = cast(list[bytes], answer.images)  # Every link has been fetched by now.
            images = await self._files.store(work, made, self._receipt.warnings)
            if self._lost:
                raise LeaseLost
            return outcome.succeeded(
                self.lease, self._snapshot, work, answer, images, self._receipt
            )
        except (LeaseLost, LeftRunning):
            raise
        except Failure as failure:
            return self._failed(failure)
        except Exception as error:
            return self._failed(self._hold.provider().internal_failure(error))

    async def _answer(self, batch: Requests) -> Answer:
        try:
            return await self._hold.interruption.guard(partial(self._buy, batch))
        except Interrupted:
            return await self._after_interrupt()
        finally:
            self._free_its_place()

    def _free_its_place(self) -> None:
        """Until its requests reach a local model's pool, the job holds a place there."""
        if self.pool:
            self.pool.stop_expecting(self._hold)

    async def _load(self, batch: Requests) -> Work:
        documents = batch if isinstance(batch, dict) else await asyncio.shield(batch)
        document = documents.get(self.lease.id)
        if document is None:
            raise LeaseLost
        work = Work.model_validate_json(document)
        if self.lease.polled:
            log.info("resumed", extra={"job_id": self.lease.id, "provider": self.lease.provider})
        if work.watched:
            self.feed.replay()
        return work

    async def _buy(self, batch: Requests) -> Answer:
        work = self._work = await self._load(batch)
        self._on_end = self._tell_observers()
        member = self._snapshot.members[self.lease.member]
        submits = len(work.remote_jobs or ()) < len(parts.firsts(member, work.params.get("n", 1)))
        call = Call(
            kind=self._snapshot.kind,
            member=member,
            prompt=self._snapshot.render(work.prompt),
            params=member.params_for(work.params),
            inputs=await self._files.inputs(work) if submits else [],
            mask=await self._files.mask(work) if submits else None,
            feed=self.feed,
        )
        # After a stall, another worker may be buying this job already.
        if time.monotonic() > self._sure_until and not await self._hold.still_holds():
            raise LeaseLost
        began = time.monotonic() if self._began is None else self._began
        self._purchase = Purchase(call, self._hold, work.remote_jobs or {}, began)
        self._free_its_place()
        try:
            return await self._purchase.run()
        finally:
            self._latency_ms = round((time.monotonic() - began) * 1000)
            self._receipt = self._purchase.receipt()

    async def _after_interrupt(self) -> Answer:
        """Gives the outputs of the calls that did end, where nobody could fetch them again."""
        if self._purchase:
            await self._purchase.finish_submits()
            if self._cancelled and self._hold.provider_is_gone:  # Upkeep could not reach it.
                await self._purchase.cancel_remote_jobs()
        await self._hold.finish_saves()
        if self._lost:
            raise LeaseLost
        if self._hold.has_remote_jobs:
            raise LeftRunning
        if answer := self._purchase and self._purchase.answer_so_far():
            return answer
        if not self._purchase or not self._purchase.may_have_started:
            raise Failure("worker_lost", "the worker shut down before the call")
        raise Failure("worker_lost", "the worker shut down during the call", lost=True)

    async def _record(self, settlement: Settlement) -> Settlement:
        """Gives what was written."""
        await self._hold.finish_saves()
        try:
            held = await self._settle(settlement)
        except DataRefused as error:
            self._receipt = Receipt()
            settlement = self._failed(self._hold.provider().internal_failure(error, lost=False))
            held = await self._settle(settlement)
        if not held:
            raise LeaseLost
        return settlement

    def _settle(self, settlement: Settlement) -> Awaitable[bool]:
        settlement.latency_ms = self._latency_ms
        settlement.request_id, settlement.usage = self._receipt.request_id, self._receipt.usage
        settlement.remote_ended = bool(self._purchase and self._purchase.remote_ended)
        return self._services.writes.settlements.write(settlement)

    def _failed(self, failure: Failure) -> Settlement:
        fleet = self._services.view.fleet
        return outcome.failed(self.lease, failure, self._snapshot, fleet, self._receipt)


def log_settlement(lease: Lease, settlement: Settlement) -> None:
    level = logging.WARNING if settlement.attempt_error else logging.INFO
    if log.isEnabledFor(level):
        fields: dict[str, object] = {"job_id": lease.id, "provider": lease.provider}
        fields |= {"attempt": lease.attempt, "latency_ms": settlement.latency_ms}
        if error := settlement.attempt_error:
            fields |= {"code": error.code, "error": error.message}
        log.log(level, settlement.status or "requeued", extra=fields)
