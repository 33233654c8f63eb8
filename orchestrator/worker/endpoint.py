"""Sends one webhook's deliveries. Each webhook has its own, so that none holds up another."""

import asyncio
from collections.abc import Sequence
from functools import partial
from typing import Any
from uuid import uuid4

import httpx

from orchestrator.db import jobs, webhooks
from orchestrator.db.link import Link
from orchestrator.db.webhooks import Result
from orchestrator.domain import clock
from orchestrator.domain.failure import Failure
from orchestrator.domain.generation import Generation
from orchestrator.providers.http import HEADERS, Http, Request
from orchestrator.routing import signing
from orchestrator.worker.patience import log, wait_for

EVERY = 1.0
MOST_AT_ONCE = 32
MAX_ANSWER_BYTES = 64_000
LONGEST_WAIT = 3600.0


class Endpoint:
    def __init__(self, name: str, link: Link, http: Http) -> None:
        self.name = name
        self.sending: set[asyncio.Task[None]] = set()
        self._link = link
        self._http = http
        self._entry: dict[str, Any] = {}
        self._keys: Sequence[bytes] = ()
        self._results: list[Result] = []
        self._wake = asyncio.Event()
        self._exchanging = asyncio.Lock()
        self._down = False
        self._leaving = False
        self._last_error = ""

    def take_up(self, entry: dict[str, Any], keys: Sequence[bytes]) -> None:
        self._entry, self._keys = entry, keys
        self._wake.set()

    def retire(self) -> None:
        """Take no more. What is being sent is still recorded."""
        self._keys = ()

    def announce(self) -> None:
        if not self._down:  # A backlog that grows then costs no statement.
            self._wake.set()

    async def step(self) -> None:
        self._wake.clear()
        if not self._leaving:
            await self._exchange(MOST_AT_ONCE)
        await wait_for(self._wake, EVERY)

    async def finish(self) -> None:
        """Send until nothing is due."""
        self._leaving = True
        await self._exchange(MOST_AT_ONCE)
        while self.sending or self._results:
            if not self._results:
                await asyncio.wait(self.sending, return_when=asyncio.FIRST_COMPLETED)
            await self._exchange(MOST_AT_ONCE)

    async def hand_back(self) -> None:
        """Hang up, so that the next worker need not wait for the leases to run out."""
        self._leaving = True
        async with self._exchanging:  # One that is under way may yet start more.
            for task in self.sending:
                task.cancel()
        if self.sending:
            await asyncio.wait(self.sending)
        if self._results:
            await self._exchange(0)

    async def _exchange(self, most: int) -> None:
        async with self._exchanging:
            entry, keys, token = self._entry, self._keys, str(uuid4())
            results, room = list(self._results), max(most - len(self.sending), 0) if keys else 0
            if not results and not room:
                return
            taken = await self._link.run(webhooks.exchange(self.name, entry, results, token, room))
            del self._results[: len(results)]
            self._down = taken.down
            for job in await self._load(taken.jobs, token):
                task = asyncio.create_task(_send(self._http, job, entry, keys))
                task.add_done_callback(partial(self._ended, job.id, token))
                self.sending.add(task)

    async def _load(self, ids: list[str], token: str) -> list[Generation]:
        """Those that have been erased meanwhile are left out."""
        try:
            return await self._link.run(jobs.get(ids, None)) if ids else []
        except BaseException:
            self._results += [Result(job_id, token, "handed_back") for job_id in ids]
            raise

    def _ended(self, job_id: str, token: str, task: asyncio.Task[None]) -> None:
        self.sending.discard(task)
        self._wake.set()
        if task.cancelled():
            self._results.append(Result(job_id, token, "handed_back"))
        elif error := task.exception():
            self._results.append(self._failed(job_id, token, error))
        else:
            self._results.append(Result(job_id, token, "delivered"))
            self._last_error = ""

    def _failed(self, job_id: str, token: str, error: BaseException) -> Result:
        known = isinstance(error, Failure)
        failure = error if isinstance(error, Failure) else Failure("internal", "an internal error")
        if failure.message != self._last_error:
            self._last_error = failure.message
            fields = {"webhook": self.name, "job_id": job_id, "error": failure.message}
            log.warning("a delivery failed", extra=fields, exc_info=None if known else error)
        unreachable = known and not failure.lost and not failure.isolated
        wait = failure.wait and min(failure.wait, LONGEST_WAIT)
        return Result(job_id, token, "failed", failure.message, unreachable, wait)


async def _send(http: Http, job: Generation, entry: dict[str, Any], keys: Sequence[bytes]) -> None:
    """Raises `Failure` unless the status is 2xx: an `isolated` one where there was an answer."""
    headers, body = signing.message(job, keys, clock.timestamp())
    request = Request("POST", httpx.URL(entry["url"]), HEADERS | headers, body)
    head: dict[str, str] = {}
    try:
        reply = await http.send(request, entry["timeout"], MAX_ANSWER_BYTES, head.update)
    except Failure as failure:
        failure.isolated = bool(head)
        if failure.code != "bad_output":
            raise
        if head.get("content-encoding", "identity") != "identity":
            raise Failure("bad_output", "the answer cannot be decoded", isolated=True) from None
        return  # A 2xx whose body was too long, or cut short. Only its status matters.
    if not reply.ok:
        message = f"HTTP {reply.status}"
        raise Failure("unavailable", message, wait=reply.named_wait(), isolated=True)
