"""A provider as one worker calls it: an adapter, plus what every adapter needs done around it."""

import asyncio
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from copy import copy
from typing import Any

import httpx

from orchestrator.domain.errors import ConfigError
from orchestrator.domain.failure import Failure
from orchestrator.domain.lease import RemoteJob
from orchestrator.providers import media
from orchestrator.providers.adapter import Missing, Pending, Polled
from orchestrator.providers.api import HttpAdapter, Refusal
from orchestrator.providers.call import Answer, Call
from orchestrator.providers.download import download, host_and_port
from orchestrator.providers.entries import HttpEntry
from orchestrator.providers.http import Http
from orchestrator.providers.kinds import adapter_type
from orchestrator.providers.local.adapter import Local
from orchestrator.providers.local.pool import Pool
from orchestrator.providers.remote.adapter import Remote
from orchestrator.providers.remote.task import Task
from orchestrator.providers.secrets import Scrubber, of_environment
from orchestrator.routing.entries import ProviderEntry
from orchestrator.routing.snapshot import Member

ABORT_TIMEOUT = 3.0


class Provider:
    """Its methods raise only `Failure`, with the key taken out."""

    def __init__(
        self,
        config: Mapping[str, Any],
        secret: str | None,
        http: Http,
        scrubber: Scrubber | None = None,
        pool: Pool | None = None,
    ) -> None:
        """`scrubber` is that of its earlier entry or key, if it had one. A local one has a pool."""
        kind = adapter_type(config["kind"])
        self.entry: ProviderEntry = kind.entry_type.model_validate(config)
        self.address = config["kind"], config.get("base_url")
        self.scrubber = scrubber or (of_environment() if pool else Scrubber(None))
        self.scrubber.add(secret)
        self._adapter = kind(self.entry, secret, http)
        self.pool = pool
        if pool and isinstance(self._adapter, Local):
            self._adapter.pool = pool
        self.is_polled = isinstance(self._adapter, Polled)
        self._http = http
        self._trusted = set(self.entry.download_hosts)
        if isinstance(self.entry, HttpEntry):
            self._trusted.add(host_and_port(httpx.URL(self.entry.base_url)))
        self._next_poll = 0.0

    @property
    def poll_every(self) -> float:
        return self._polled.poll_every

    def for_task(self, task: Task) -> "Provider":
        """A remote provider, as one attempt calls it."""
        bound, adapter = copy(self), Remote(self.entry, None, self._http)
        bound._adapter, adapter.task = adapter, task
        bound.address = self.entry.kind, task.id  # So that no later entry takes its place.
        return bound

    async def generate(self, call: Call) -> Answer | RemoteJob:
        call.receipt.may_be_sent = not isinstance(self._adapter, HttpAdapter)  # Or `buy` says when.
        try:
            with self._scrubbed_failures():
                result = await self._adapter.generate(call)
                return result if isinstance(result, RemoteJob) else _checked(result, call)
        except (Failure, asyncio.CancelledError) as error:
            has_text = call.feed.has_text(call.first, call.n)
            if isinstance(error, Failure) and has_text and not error.never_started:
                error.billed = "maybe"  # Whatever ended it, the model had begun.
            if not isinstance(error, Failure) or error.lost:
                with suppress(Exception):
                    await asyncio.wait_for(self._adapter.abort(call), ABORT_TIMEOUT)
            raise

    async def poll(self, call: Call, job: RemoteJob) -> Answer | Failure | Pending:
        await self._wait_to_poll()
        try:
            with self._scrubbed_failures():
                state = await self._polled.poll(call, job)
        except Failure as failure:
            if failure.code == "rate_limited":  # The limit is on all of our polls together.
                resume_at = time.monotonic() + min(failure.wait or 1, 60)
                self._next_poll = max(self._next_poll, resume_at)
            raise Missing(failure.message) if _is_404(failure) else failure from None
        if isinstance(state, Pending):
            return state
        try:
            with self._scrubbed_failures():
                if isinstance(state, Failure):
                    raise state
                return _checked(state, call)
        except Failure as failure:
            return failure

    async def cancel(self, job: RemoteJob, *, with_its_key: bool) -> bool:
        """Says whether the job is known to run no more. Another key's 404 does not show that."""
        try:
            with self._scrubbed_failures():
                return await self._polled.cancel(job)
        except Failure as failure:
            if with_its_key and _is_404(failure):
                return True
            raise

    async def collect(self, call: Call, answer: Answer) -> Answer:
        """The answer with every image as bytes, and no key in any text."""
        answer.texts = [self.scrubber.output(text) for text in answer.texts]
        if all(isinstance(image, bytes) for image in answer.images):
            return answer
        results = await asyncio.gather(*map(self._fetch, answer.images))
        failures = [result for result in results if isinstance(result, Failure)]
        answer.images = [result for result in results if isinstance(result, bytes)]
        if not answer.images:
            raise failures[0]
        answer.withheld += len(failures)
        call.receipt.warnings += [f"an output was left out: {each.message}" for each in failures]
        return answer

    async def check(self, members: Sequence[Member]) -> str:
        """May raise `Unchecked` too."""
        with self._scrubbed_failures():
            return self.scrubber.one_line(await self._adapter.check(members))

    def storable(self, job: RemoteJob) -> RemoteJob:
        data = {name: self.scrubber.output(value) for name, value in job.data.items()}
        return job.model_copy(update={"id": self.scrubber.output(job.id), "data": data})

    def internal_failure(self, error: Exception, *, lost: bool = True) -> Failure:
        # Without a traceback, whose messages could quote the key.
        message = self.scrubber.one_line(f"{type(error).__name__}: {error}")
        return Failure("internal", message, billed="maybe", lost=lost)

    @property
    def _polled(self) -> Polled:
        if not isinstance(self._adapter, Polled):
            raise ConfigError(f"the kind {self.entry.kind!r} has no remote jobs")
        return self._adapter

    async def _wait_to_poll(self) -> None:
        now = time.monotonic()
        turn = max(self._next_poll, now)
        self._next_poll = turn + 1 / self._polled.polls_per_second
        await asyncio.sleep(turn - now)

    async def _fetch(self, image: bytes | str) -> bytes | Failure:
        try:
            with self._scrubbed_failures():
                if isinstance(image, bytes):
                    return image
                if image.startswith("data:"):
                    return media.from_base64(image)
                return await download(self._http, image, self._trusted, self.entry.timeout)
        except Failure as failure:
            return failure

    @contextmanager
    def _scrubbed_failures(self) -> Iterator[None]:
        """Adapters read answers as if they had the right shape. This is where they do not."""
        try:
            yield
        except Failure as failure:
            failure.message = self.scrubber.one_line(failure.message)
            raise
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            message = (
                f"the answer is not in the format of {self.entry.kind}; check the provider's "
                f"base_url ({type(error).__name__}: {error})"
            )
            raise Failure("bad_output", self.scrubber.one_line(message), billed="maybe") from None


def _checked(answer: Answer, call: Call) -> Answer:
    answer.texts = [text for text in answer.texts if text.strip()]
    if not all(isinstance(image, bytes | str) for image in answer.images):
        raise TypeError("an image is neither bytes nor a link")
    if not (answer.images if call.kind == "image" else answer.texts):
        raise Failure("no_output", f"the answer holds no {call.kind}", billed="maybe")
    return answer


def _is_404(failure: Failure) -> bool:
    return isinstance(failure, Refusal) and failure.reply.status in (404, 410)
