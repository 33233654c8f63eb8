"""Everything that one attempt asks of its provider. Each call is submitted once."""

import asyncio
import time
from collections.abc import Mapping
from contextlib import suppress

from orchestrator.domain.failure import Failure
from orchestrator.domain.lease import RemoteJob
from orchestrator.providers import parts
from orchestrator.providers.call import Answer, Call, Receipt
from orchestrator.providers.holder import Holder
from orchestrator.providers.parts import Part
from orchestrator.providers.polling import Polling
from orchestrator.providers.provider import Provider

# How often the calls that were rate-limited are tried, once others of the job are paid for.
ROUNDS = 6
CANCEL_TRIES = 3
# Up to this age, an attempt's results last long enough for another worker to fetch them again.
FETCH_AGAIN_WITHIN = 120.0


class Purchase:
    def __init__(
        self, call: Call, holder: Holder, resumed: Mapping[int, RemoteJob], began: float
    ) -> None:
        """`resumed` is what earlier workers submitted. `began` is by `time.monotonic`."""
        self._holder = holder
        self._began = began
        self._parts = parts.split(call)
        self._claimed_call_is_used = bool(resumed)
        self._submits: list[tuple[Part, asyncio.Task[Answer | RemoteJob]]] = []
        call.feed.outputs = call.n
        for number, job in resumed.items():
            self._parts[number].accept(job)

    @property
    def remote_ended(self) -> bool:
        return not any(part.remote_job for part in self._parts)

    @property
    def only_polls(self) -> bool:
        """Whether another worker could take over now, with nothing lost and nothing sent twice."""
        is_fresh = time.monotonic() - self._began < FETCH_AGAIN_WITHIN
        return not any(
            part.in_transit
            or (isinstance(part.result, Answer) and not is_fresh)
            or (isinstance(part.result, Failure) and part.result.billed != "no")
            for part in self._parts
        )

    @property
    def may_have_started(self) -> bool:
        return any(part.call.receipt.may_be_sent or part.result for part in self._parts)

    def answer_so_far(self) -> Answer | None:
        return parts.joined_answer(self._parts)

    def let_go_of_images(self) -> None:
        """Once its answer has been taken, so that whoever has that can free them."""
        for part in self._parts:
            if isinstance(part.result, Answer):
                part.result.images = []

    def receipt(self) -> Receipt:
        whole, scrubber = parts.joined_receipt(self._parts), self._holder.provider().scrubber
        whole.request_id = whole.request_id and scrubber.one_line(whole.request_id)
        whole.usage = whole.usage and scrubber.figures(whole.usage)
        whole.warnings = [scrubber.one_line(warning) for warning in whole.warnings]
        return whole

    async def run(self) -> Answer:
        """Raises `Failure` only where no call gave anything."""
        for round_ in range(1, ROUNDS + 1):
            await self._buy_all([part for part in self._parts if part.result is None])
            refused = [(part, refusal) for part in self._parts if (refusal := _rate_limit(part))]
            if not refused or not self.answer_so_far() or round_ == ROUNDS:
                break
            wait = max(refusal.wait or 2.0**round_ / 2 for _, refusal in refused)
            await asyncio.sleep(min(wait, 60))
            for part, _ in refused:
                part.result = None
        if answer := self.answer_so_far():
            return answer
        failures = [part.result for part in self._parts if isinstance(part.result, Failure)]
        raise parts.gravest(failures)

    async def finish_submits(self) -> None:
        """After `run` is cancelled, wait for the ids of the remote jobs that it was starting."""
        for part, submit in self._submits:
            if not part.call.receipt.may_be_sent:
                submit.cancel()
        await asyncio.gather(*(submit for _, submit in self._submits), return_exceptions=True)

    async def cancel_remote_jobs(self) -> None:
        await asyncio.gather(*(self._cancel(p.remote_job) for p in self._parts if p.remote_job))

    async def _buy_all(self, wanted: list[Part]) -> None:
        # The attempt holds one of a capped provider's slots, so there its calls take turns.
        if len(wanted) > 1 and not self._holder.provider().entry.max_concurrency:
            async with asyncio.TaskGroup() as group:
                for part in wanted:
                    group.create_task(self._buy(part))
            return
        refused = False
        for part in wanted:
            if part.remote_job:
                await self._buy(part)
            elif not refused:
                await self._buy(part)
                refused = isinstance(part.result, Failure)

    async def _buy(self, part: Part) -> None:
        try:
            result = part.remote_job or await self._submit(part)
            answer = await self._follow(part, result) if isinstance(result, RemoteJob) else result
            part.in_transit = True
            part.result = await self._holder.provider().collect(part.call, answer)
        except Failure as failure:
            part.result = failure.without_traceback()
        except Exception as error:
            part.result = self._holder.provider().internal_failure(error)
        part.in_transit = False
        if len(self._parts) > 1 and isinstance(part.result, Answer):
            part.call.report_progress(1)

    async def _submit(self, part: Part) -> Answer | RemoteJob:
        is_extra, self._claimed_call_is_used = self._claimed_call_is_used, True
        if is_extra:
            await self._wait_for_turn()
        provider, part.in_transit = self._holder.provider(), True
        if not provider.is_polled:
            return await provider.generate(part.call)
        # Hanging up would leave a job running whose id nobody knows.
        submit = asyncio.create_task(self._submit_and_save(provider, part))
        self._submits.append((part, submit))
        return await asyncio.shield(submit)

    async def _wait_for_turn(self) -> None:
        await self._holder.book_call()
        if not await self._holder.still_holds():
            raise Failure("worker_lost", "the lease was lost")
        provider = self._holder.provider()
        if provider.is_polled and time.monotonic() - self._began > provider.entry.run_timeout:
            raise Failure("timeout", "run_timeout was over before its turn came")

    async def _submit_and_save(self, provider: Provider, part: Part) -> Answer | RemoteJob:
        result = await provider.generate(part.call)
        if isinstance(result, RemoteJob):
            part.accept(result)
            part.in_transit = False
            self._holder.save(part.number, provider.storable(result))
        return result

    async def _follow(self, part: Part, job: RemoteJob) -> Answer:
        try:
            result = await Polling(self._holder, part.call, job, self._began).until_ended()
        except Failure as failure:
            if await self._holder.still_holds() and await self._cancel(job):
                part.remote_job = None
            else:
                failure.lost = True
            raise
        part.remote_job = None
        if isinstance(result, Failure):
            raise result.without_traceback()
        return result

    async def _cancel(self, job: RemoteJob) -> bool:
        """Before the job goes elsewhere. If it fails, upkeep goes on trying."""
        for tries in range(CANCEL_TRIES):
            await asyncio.sleep(0.25 * tries)
            with suppress(Failure):
                return await self._holder.provider().cancel(
                    job, with_its_key=self._holder.has_submitting_key
                )
        return False


def _rate_limit(part: Part) -> Failure | None:
    refusal = part.result if isinstance(part.result, Failure) and not part.was_accepted else None
    is_free = refusal and refusal.code == "rate_limited" and refusal.billed == "no"
    return refusal if is_free else None
