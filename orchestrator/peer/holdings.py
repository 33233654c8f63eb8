"""The jobs that a peer holds. They, and their results, outlast its connections."""

import asyncio
from dataclasses import dataclass
from functools import partial
from typing import Any, cast, get_args

from orchestrator.domain.failure import Failure
from orchestrator.domain.request import MAX_IMAGE_BYTES, MAX_TEXT_BYTES
from orchestrator.peer.engine import Engine
from orchestrator.providers.call import Answer, Call, InputImage
from orchestrator.providers.feed import Feed
from orchestrator.providers.remote import wire
from orchestrator.providers.remote.channel import Channel
from orchestrator.providers.tokens import read_tokens
from orchestrator.worker.patience import log

# News after a lull goes out at once. What follows it within this time shares one message.
PAUSE = 0.025
Ending = tuple[wire.Result | wire.Failed, list[bytes]]


@dataclass
class _Held:
    feed: Feed
    running: asyncio.Task[None]
    ending: Ending | None = None


class Holdings:
    def __init__(self, engine: Engine) -> None:
        self.is_empty = asyncio.Event()
        self.is_empty.set()
        self._engine = engine
        self._held: dict[str, _Held] = {}
        self._running: set[asyncio.Task[None]] = set()
        self._channel: Channel[Any] | None = None
        self._with_news: set[str] = set()
        self._any_news = asyncio.Event()

    @property
    def ids(self) -> list[str]:
        return list(self._held)

    def attach(self, channel: Channel[Any] | None) -> None:
        """A new connection is told everything again, since it may be to another server."""
        self._channel = channel
        for held in self._held.values() if channel else ():
            if held.ending and channel:
                channel.send(*held.ending)
            else:
                held.feed.replay()

    def start(self, job: wire.Job, blobs: list[bytes]) -> None:
        feed = Feed(self._engine.provider.scrubber, partial(self._has_news, job.id))
        running = asyncio.create_task(self._run(job, blobs, feed))
        self._running.add(running)
        running.add_done_callback(self._running.discard)
        self._held[job.id] = _Held(feed, running)
        self.is_empty.clear()
        feed.replay()

    def release(self, task_id: str) -> None:
        if held := self._held.pop(task_id, None):
            held.running.cancel()
        if self._channel:
            self._channel.withdraw(task_id)
        if not self._held:
            self.is_empty.set()

    async def send_news(self) -> None:
        """To be called again and again."""
        await self._any_news.wait()
        self._any_news.clear()
        due, self._with_news = self._with_news, set()
        for task_id in due:
            held = self._held.get(task_id)
            if self._channel and held and not held.ending:
                for news in filter(None, (_message(task_id, each) for each in held.feed.take())):
                    self._channel.send(news)
        await asyncio.sleep(PAUSE)

    async def close(self) -> None:
        for task_id in self.ids:
            self.release(task_id)
        if self._running:
            await asyncio.wait(self._running, timeout=5)

    def _has_news(self, task_id: str, feed: Feed) -> None:
        self._with_news.add(task_id)
        self._any_news.set()

    async def _run(self, job: wire.Job, blobs: list[bytes], feed: Feed) -> None:
        ending: Ending
        try:
            call = self._call(job, blobs, feed)
            ending = _result(job.id, call, await self._engine.make(call))
            log.info("succeeded", extra={"id": job.id})
        except Exception as error:
            is_known = isinstance(error, Failure)
            failure = error if is_known else self._engine.provider.internal_failure(error)
            ending = _failed(job.id, cast(Failure, failure)), []
        if held := self._held.get(job.id):
            held.ending = ending
            if self._channel:
                self._channel.send(*ending)

    def _call(self, job: wire.Job, blobs: list[bytes], feed: Feed) -> Call:
        inputs = [
            InputImage(data, each.mime_type, each.width, each.height)
            for each, data in zip(job.inputs, blobs, strict=False)
        ]
        mask = blobs[-1] if job.mask_size else None
        member = self._engine.member_for(job.kind, job.model, job.params, len(inputs), bool(mask))
        return Call(job.kind, member, job.prompt, job.params, inputs, mask, feed)


def _message(task_id: str, news: dict[str, Any]) -> wire.Progress | wire.Text | None:
    if "text" in news:
        return wire.Text(id=task_id, index=news["index"], text=news["text"])
    done = news["progress"]
    return None if done is None else wire.Progress(id=task_id, progress=min(done, 1.0))


def _result(task_id: str, call: Call, answer: Answer) -> Ending:
    is_image = call.kind == "image"
    blobs = cast(list[bytes], answer.images) if is_image else [t.encode() for t in answer.texts]
    most = MAX_IMAGE_BYTES if is_image else MAX_TEXT_BYTES
    sizes = list(map(len, blobs))
    if len(blobs) > wire.MAX_OUTPUTS or max(sizes) > most or sum(sizes) > most * call.n:
        raise Failure("no_output", f"the outputs are over {most:,} bytes each")
    tokens = read_tokens(call.receipt.usage)
    result = wire.Result(
        id=task_id,
        sizes=sizes,
        warnings=list(dict.fromkeys(call.receipt.warnings))[: wire.MAX_WARNINGS],
        input_tokens=tokens and tokens.input,
        output_tokens=tokens and tokens.output,
    )
    return result, blobs


def _failed(task_id: str, failure: Failure) -> wire.Failed:
    log.warning("failed", extra={"id": task_id, "code": failure.code, "error": failure.message})
    code: Any = failure.code if failure.code in get_args(wire.FailureCode) else "unavailable"
    if failure.never_started or (failure.code == "rate_limited" and failure.billed == "no"):
        code = "declined"
    return wire.Failed(id=task_id, code=code, message=failure.message[:2000])
