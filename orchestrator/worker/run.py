"""One attempt at one job, from its lease to its settlement."""

import asyncio
import logging
import time
from collections.abc import Awaitable

from orchestrator.db.connection import DataRefused
from orchestrator.domain.errors import StorageError
from orchestrator.domain.failure import Failure
from orchestrator.domain.generation import Output
from orchestrator.domain.lease import Lease, Settlement, Work
from orchestrator.providers.adapter import Answer, Call, InputImage
from orchestrator.providers.provider import Provider
from orchestrator.storage import keys
from orchestrator.storage.images import BadImage
from orchestrator.storage.store import ObjectMissing
from orchestrator.worker import outcome
from orchestrator.worker.objects import Objects, Upload
from orchestrator.worker.patience import log
from orchestrator.worker.settler import Settler
from orchestrator.worker.view import View


class LeaseLost(Exception):
    """The job was cancelled, or another worker has it."""


class Run:
    def __init__(
        self, lease: Lease, provider: Provider, view: View, objects: Objects, settler: Settler
    ) -> None:
        self.lease = lease
        self._provider = provider
        self._view = view
        self._objects = objects
        self._settler = settler
        self._snapshot = view.snapshot(lease.lane)
        self._lost = False
        self._interrupted = False
        self._calling: asyncio.Timeout | None = None
        self._latency_ms: int | None = None
        self._uploaded: list[str] = []

    async def run(self, batch: Awaitable[dict[str, str]]) -> None:
        try:
            recorded = await self._record(await self._attempt(batch))
        except LeaseLost:
            log.info("discarded: cancelled, or the lease was lost", extra={"job_id": self.lease.id})
        else:
            log_settlement(self.lease, recorded)
            if recorded.status == "succeeded":
                return
        # The database has said that this lease will never name them.
        await self._objects.delete(self._uploaded)

    def lose(self) -> None:
        self._lost = True
        self.interrupt()

    def interrupt(self) -> None:
        """Give up the call. A result that has already arrived is still stored."""
        if self._calling and not self._interrupted:
            self._calling.reschedule(0)
        self._interrupted = True

    async def _attempt(self, batch: Awaitable[dict[str, str]]) -> Settlement:
        try:
            work, call, answer = await self._interruptible_call(batch)
            images = await self._store_images(work, answer)
            return outcome.succeeded(self.lease, call, answer, images)
        except LeaseLost:
            raise
        except Failure as failure:
            return self._failed(failure)
        except Exception as error:
            # Without a traceback, whose messages could quote the key.
            message = self._provider.one_line(f"{type(error).__name__}: {error}")
            return self._failed(Failure("internal", message, lost=True))

    async def _interruptible_call(
        self, batch: Awaitable[dict[str, str]]
    ) -> tuple[Work, Call, Answer]:
        try:
            async with asyncio.timeout(0 if self._interrupted else None) as self._calling:
                document = (await asyncio.shield(batch)).get(self.lease.id)
                if document is None:
                    raise LeaseLost
                work = Work.model_validate_json(document)
                call = await self._prepare(work)
                return work, call, await self._timed_call(call)
        except TimeoutError:
            if not self._interrupted:
                raise
            if self._lost:
                raise LeaseLost from None
            raise Failure(
                "worker_lost", "the worker shut down during the call", lost=True
            ) from None
        finally:
            self._calling = None

    async def _prepare(self, work: Work) -> Call:
        # Keys are derived, never read from the row, so a job reaches only its own objects.
        inputs = []
        for number, info in enumerate(work.inputs, 1):
            key = keys.input_key(work.owner, self.lease.id, number, info.mime_type)
            inputs.append(InputImage(await self._read(key), info.mime_type))
        return Call(
            kind=self._snapshot.kind,
            member=self._snapshot.members[self.lease.member],
            prompt=self._snapshot.render(work.prompt),
            params=work.params,
            inputs=inputs,
            mask=await self._read(keys.mask_key(work.owner, self.lease.id)) if work.mask else None,
        )

    async def _read(self, key: str) -> bytes:
        try:
            return await self._objects.get(self.lease.id, key)
        except ObjectMissing:
            raise Failure("invalid_request", f"the input {key} is missing from the store") from None
        except StorageError as error:
            raise Failure("internal", f"the input {key} cannot be read: {error}") from None

    async def _timed_call(self, call: Call) -> Answer:
        started = time.monotonic()
        try:
            return await self._provider.generate(call)
        finally:
            self._latency_ms = round((time.monotonic() - started) * 1000)

    async def _store_images(self, work: Work, answer: Answer) -> list[Output]:
        outputs: list[Output] = []
        uploads: list[Upload] = []
        for data in answer.images:
            assert isinstance(data, bytes)
            try:
                info, thumbnail = await self._objects.decode(data)
            except BadImage as problem:
                answer.warnings.append(f"an image from the provider {problem}")
                continue
            lease = self.lease
            key, thumbnail_key = keys.output_keys(
                work.owner, lease.id, lease.token, lease.attempt, len(outputs) + 1, info.mime_type
            )
            outputs.append(Output(kind="image", key=key, thumbnail_key=thumbnail_key, **vars(info)))
            uploads += [
                Upload(key, data, info.mime_type),
                Upload(thumbnail_key, thumbnail, "image/webp"),
            ]
        if answer.images and not outputs:
            raise Failure("bad_output", answer.warnings[-1], billed="maybe")
        if uploads:
            # Never interrupted: a thread that is still uploading could outlast the clean-up.
            await asyncio.gather(*map(self._upload, uploads))
        if self._lost:
            raise LeaseLost
        return outputs

    async def _upload(self, upload: Upload) -> None:
        self._uploaded.append(upload.key)
        await self._objects.put(self.lease.id, upload, wanted=lambda: not self._lost)

    async def _record(self, settlement: Settlement) -> Settlement:
        """Gives what was written."""
        settlement.latency_ms = self._latency_ms
        try:
            held = await self._settler.settle(settlement)
        except DataRefused as error:
            failure = Failure("internal", self._provider.one_line(str(error)), billed="maybe")
            settlement = self._failed(failure)
            held = await self._settler.settle(settlement)
        if not held:
            raise LeaseLost
        return settlement

    def _failed(self, failure: Failure) -> Settlement:
        return outcome.failed(self.lease, failure, self._snapshot, self._view.fleet)


def log_settlement(lease: Lease, settlement: Settlement) -> None:
    level = logging.WARNING if settlement.attempt_error else logging.INFO
    if log.isEnabledFor(level):
        fields: dict[str, object] = {"job_id": lease.id, "provider": lease.provider}
        fields |= {"attempt": lease.attempt, "latency_ms": settlement.latency_ms}
        if error := settlement.attempt_error:
            fields |= {"code": error.code, "error": error.message}
        log.log(level, settlement.status or "requeued", extra=fields)
