"""One attempt, for as long as it takes a slot of one connection."""

import asyncio
import time
from typing import Any

from orchestrator.domain.failure import Failure
from orchestrator.domain.generation import CUT_OFF
from orchestrator.domain.request import MAX_IMAGE_BYTES, MAX_TEXT_BYTES
from orchestrator.providers.call import Answer, Call
from orchestrator.providers.remote import wire
from orchestrator.providers.remote.channel import Channel
from orchestrator.providers.remote.entry import RemoteEntry
from orchestrator.providers.remote.wire import Close, Closed

Made = tuple[wire.Result, list[bytes]]


class Task:
    def __init__(
        self, task_id: str, channel: Channel[Any], *, age: float = 0, is_held: bool = False
    ) -> None:
        """It `is_held` if the peer has it from an earlier connection."""
        self.id = task_id
        self.is_held = is_held
        # The connection has ended, and its peer may have the job.
        self.is_cut_off = False
        self.has_news = False
        self.heard_at = time.monotonic()
        self.began = self.heard_at - age
        self._channel = channel
        self._call: Call | None = None
        self._has_begun = asyncio.Event()
        self._early: list[wire.Progress | wire.Text] = []
        self._streamed = 0
        self._ending: asyncio.Future[Made | Failure] = asyncio.get_running_loop().create_future()

    @property
    def has_ended(self) -> bool:
        return self._ending.done()

    async def perform(self, call: Call, entry: RemoteEntry) -> Answer:
        call.receipt.request_id, call.receipt.may_be_sent = self.id, self.is_held
        self._call = call
        self._has_begun.set()
        for news in self._early:
            self._pass_on(call, news)
        self._early.clear()
        if not self.is_held and not self.has_ended:
            self.is_held = call.receipt.may_be_sent = True
            self._channel.send(*_job(self.id, call))
        ending = await self._until_ended(entry)
        if isinstance(ending, Failure):
            raise ending.without_traceback()
        return _answer(call, *ending)

    def hear(self, news: wire.Progress | wire.Text | wire.Failed) -> None:
        if not self.is_held or self.has_ended:
            return
        self.has_news, self.heard_at = True, time.monotonic()
        if isinstance(news, wire.Failed):
            self._end(_failure(news))
        elif isinstance(news, wire.Text):
            self._hear_text(news)
        elif self._call:
            self._pass_on(self._call, news)

    async def expects(self, result: wire.Result) -> bool:
        """Asked before the bytes are read. After a takeover, it waits for the job's request."""
        if not self.is_held:
            return False
        await self._has_begun.wait()
        if self.has_ended or not self._call:
            return False
        each = MAX_IMAGE_BYTES if self._call.kind == "image" else MAX_TEXT_BYTES
        if sum(result.sizes) > each * self._call.n:
            raise Closed(Close.MALFORMED, f"a result is over {each:,} bytes for each output")
        return True

    def finish(self, result: wire.Result, blobs: list[bytes]) -> None:
        self._end((result, blobs))

    def cut_off(self) -> None:
        if not self.is_held:
            self._end(Failure("worker_lost", "its peer left before the job was sent"))
        elif not self.has_ended:
            self.is_cut_off = True

    def give_up(self, why: str) -> None:
        self._end(Failure("worker_lost", f"its peer did not come back ({why})", lost=True))

    def drop(self) -> None:
        """Nobody waits for it any more."""
        self._has_begun.set()
        self._ending.cancel()
        self._call = None

    def _end(self, ending: Made | Failure) -> None:
        if not self.has_ended:
            self._ending.set_result(ending)

    def _hear_text(self, news: wire.Text) -> None:
        # A piece takes more memory than its characters do.
        self._streamed += max(len(news.text), 16)
        if self._streamed > MAX_TEXT_BYTES * (self._call.n if self._call else 1):
            raise Closed(Close.MALFORMED, "a text is too long")
        if self._call:
            self._pass_on(self._call, news)
        else:
            self._early.append(news)

    def _pass_on(self, call: Call, news: wire.Progress | wire.Text) -> None:
        if isinstance(news, wire.Progress):
            call.report_progress(news.progress)
        elif call.kind == "text" and (index := news.index or 0) < call.n:
            call.report_text(news.text, index)

    async def _until_ended(self, entry: RemoteEntry) -> Made | Failure:
        self.heard_at = time.monotonic()
        while not self.has_ended:
            silent, running = (time.monotonic() - since for since in (self.heard_at, self.began))
            if running >= entry.run_timeout:
                raise Failure("timeout", f"its peer took over {entry.run_timeout:g} s", lost=True)
            if silent >= entry.timeout:
                raise Failure(
                    "timeout", f"no news from its peer for {entry.timeout:g} s", lost=True
                )
            left = min(entry.timeout - silent, entry.run_timeout - running)
            await asyncio.wait([self._ending], timeout=left)
        return self._ending.result()


def _job(task_id: str, call: Call) -> tuple[wire.Job, list[bytes]]:
    job = wire.Job(
        id=task_id,
        kind=call.kind,
        model=call.member.model,
        prompt=call.prompt,
        params=call.params | call.member.extra_body,
        inputs=[
            wire.Picture(mime_type=i.mime_type, width=i.width, height=i.height, size=len(i.data))
            for i in call.inputs
        ],
        mask_size=len(call.mask) if call.mask else None,
    )
    return job, [*(image.data for image in call.inputs), *filter(None, [call.mask])]


def _failure(said: wire.Failed) -> Failure:
    if said.code == "declined":
        return Failure("worker_lost", f"its peer gave it back: {said.message}")
    return Failure(said.code, said.message)


def _answer(call: Call, result: wire.Result, blobs: list[bytes]) -> Answer:
    call.receipt.usage = (
        result.model_dump(include={"input_tokens", "output_tokens"}, exclude_none=True) or None
    )
    # After a colon, a peer's words are kept from the job's owner.
    call.receipt.warnings += [
        w if w == CUT_OFF else f"the model warns: {w}" for w in result.warnings or ()
    ]
    if call.kind == "image":
        return Answer(images=list(blobs))
    try:
        return Answer(texts=[blob.decode() for blob in blobs])
    except UnicodeDecodeError:
        raise Failure("bad_output", "the text is not UTF-8", billed="maybe") from None
