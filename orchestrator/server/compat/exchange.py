"""One request in OpenAI's protocol, from its enqueue until its answer has gone out."""

import asyncio
import hashlib
from collections.abc import Coroutine, Mapping
from contextlib import suppress
from functools import partial
from typing import Any, Self, TypeVar, cast
from uuid import uuid4

from fastapi import Response
from pydantic import BaseModel
from pydantic_core import to_json
from starlette.background import BackgroundTask
from starlette.requests import ClientDisconnect

from orchestrator.client.backend import Backend
from orchestrator.client.enqueue import Enqueue
from orchestrator.db import unanswered
from orchestrator.domain.errors import DatabaseError, QueueFull, Refused
from orchestrator.domain.generation import Generation
from orchestrator.domain.request import DEFAULT_OWNER
from orchestrator.server.callers import Caller, ask
from orchestrator.server.errors import FINAL, HttpError, invalid
from orchestrator.server.views import seen_by

T = TypeVar("T")
GIVE_UP_TRIES = 1200  # Ten minutes.
_STATUSES = {
    "invalid_request": 400,
    "content_policy": 400,
    "route_unavailable": 503,
    "queue_timeout": 504,
    "deadline_exceeded": 504,
}


class Exchange:
    job: Generation
    _entry: unanswered.Entry

    def __init__(self, caller: Caller) -> None:
        self.caller = caller
        self.given_key = caller.request.headers.get("idempotency-key") or None
        if len(self.given_key or "") > 256:
            raise invalid("Idempotency-Key", "must have at most 256 characters")

    @classmethod
    async def begin(cls, caller: Caller, request: Mapping[str, Any]) -> Self:
        self = cls(caller)
        enqueue = partial(self._enqueue, request=request)
        self.job = await caller.client._with_backend(enqueue, store=bool(request.get("inputs")))
        # The hang-up that came before this repeat has cancelled the job with its key.
        while self.given_key and _was_given_up(self.job):
            self.job = await caller.client.retry(self.job.id)
        return self

    @property
    def headers(self) -> dict[str, str]:
        return {"x-request-id": self.job.id}

    async def while_awaited(self, work: Coroutine[Any, Any, T]) -> T:
        """If the caller hangs up meanwhile, a job that has not started is cancelled."""
        try:
            return await self.caller.unless_gone(work)
        except ClientDisconnect:
            await self._give_up()
            raise
        except HttpError:
            await self.answered()
            raise

    async def result(self) -> Generation:
        job = self.job if self.job.finished else await self.caller.client.wait(self.job.id)
        return self.succeeded(job)

    def succeeded(self, finished: Generation) -> Generation:
        """Raises for any other ending. Its attempts are spent, so the client must not repeat it."""
        job = seen_by(self.caller, finished)
        if job.status == "succeeded":
            return job
        if not job.error:
            raise HttpError(409, "cancelled", "the job was cancelled", headers=FINAL | self.headers)
        status = _STATUSES.get(job.error.code, 502)
        raise HttpError(status, job.error.code, job.error.message, headers=FINAL | self.headers)

    def response(self, body: BaseModel) -> Response:
        content = to_json(body, exclude_none=True)
        return Response(
            content, 200, self.headers, "application/json", BackgroundTask(self.answered)
        )

    async def answered(self) -> None:
        with suppress(DatabaseError):  # Upkeep forgets it in a day.
            await ask(self.caller.client, unanswered.answered(self._entry))

    async def keep_to(self, attempt: int | None) -> None:
        """Its text is going out. Only a repeat with a key could get that of another attempt."""
        await self.answered()
        if not self.given_key:
            with suppress(DatabaseError):
                await ask(self.caller.client, unanswered.make_last_attempt(self.job.id, attempt))

    async def _give_up(self) -> None:
        """An outage of the database may be the very reason for the hang-up."""
        for _ in range(GIVE_UP_TRIES):
            with suppress(DatabaseError):
                await ask(self.caller.client, unanswered.give_up_on(self.job.id, self._entry))
                return
            await asyncio.sleep(0.5)

    def _enqueue(self, backend: Backend, request: Mapping[str, Any]) -> Generation:
        owner, holder = self.caller.key.owner or DEFAULT_OWNER, str(uuid4())
        count = self.caller.request.headers.get("x-stainless-retry-count", "")
        retries = int(count) if count.isdecimal() and len(count) < 6 else 0
        digest = _digest(self.caller.key.id, request)
        key = backend.run(unanswered.await_answer(owner, self.given_key, digest, retries, holder))
        self._entry = unanswered.Entry(owner, key, holder)
        try:
            return Enqueue(backend, [{**request, "owner": owner, "key": key}]).send()[0]
        except QueueFull:
            backend.run(unanswered.give_up_on(None, self._entry))
            raise
        except Refused:
            backend.run(unanswered.answered(self._entry))
            raise


def _was_given_up(job: Generation) -> bool:
    return job.status == "cancelled" and not any(attempt.counted for attempt in job.attempts)


def _digest(key_id: str, request: Mapping[str, Any]) -> bytes:
    images = cast(list[bytes], [*request.get("inputs", ()), request.get("mask") or b""])
    rest = {name: value for name, value in request.items() if name not in ("inputs", "mask")}
    hashes = [hashlib.sha256(image).hexdigest() for image in images]
    return hashlib.sha256(to_json([key_id, rest, hashes])).digest()
