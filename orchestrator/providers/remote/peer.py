"""One connection of a peer, as the server sees it. Nothing that the peer says is trusted."""

import time
from collections.abc import Callable
from typing import Any, NoReturn

from orchestrator.providers.remote import wire
from orchestrator.providers.remote.channel import Channel
from orchestrator.providers.remote.conduct import Conduct
from orchestrator.providers.remote.entry import RemoteEntry
from orchestrator.providers.remote.task import Task
from orchestrator.providers.remote.wire import Close, Closed


class Peer:
    def __init__(
        self,
        identity: str,
        provider: str,
        entry: RemoteEntry,
        hello: wire.Hello,
        channel: Channel[wire.FromPeer],
        conduct: Conduct,
    ) -> None:
        self.identity = identity
        self.provider = provider
        self.entry = entry
        self.hello = hello
        self.channel = channel
        self.conduct = conduct
        self.tasks: dict[str, Task] = {}
        self.served = 0
        self.given_a_job_at = 0.0
        self.left_at: float | None = None
        self.is_welcomed = False
        self._declared, self._device = hello.slots, hello.device

    @property
    def key_id(self) -> str:
        return self.identity.partition(":")[0]

    @property
    def label(self) -> str:
        """The name is the peer's own choice, and the key is not."""
        return f"{self.hello.name} (key {self.key_id})"

    @property
    def slots(self) -> int:
        if not self.is_welcomed or self.left_at is not None or self.conduct.is_benched:
            return 0
        return min(self._declared, 1 if self.conduct.is_on_trial else self.entry.max_slots)

    @property
    def room(self) -> int:
        return max(self.slots - len(self.tasks), 0)

    @property
    def is_gone(self) -> bool:
        """Its grace period is over."""
        return self.left_at is not None and time.monotonic() - self.left_at > self.entry.grace

    @property
    def state(self) -> str:
        if self.left_at is not None:
            return "disconnected"
        if self.conduct.is_benched:
            return "benched"
        return "working" if self.tasks else "idle" if self._declared else "loading"

    def report(self) -> dict[str, Any]:
        return {
            "name": self.hello.name,
            "model": self.hello.model,
            "device": self._device,
            "provider": self.provider,
            "key_id": self.key_id,
            "state": self.state,
            "error": self.conduct.why_benched if self.conduct.is_on_trial else None,
            "slots": min(self._declared, self.entry.max_slots),
            "running": len(self.tasks),
            "served": self.served,
        }

    def release(self, task_id: str) -> None:
        self.tasks.pop(task_id, None)
        self.channel.send(wire.Release(id=task_id))

    def left(self, why: Closed) -> None:
        """Unless it was sent away, its jobs wait out the grace period."""
        self.left_at = time.monotonic()
        if why.code == Close.MALFORMED:
            self.conduct.bench("a malformed message")
        may_return = why.code not in (Close.GOODBYE, Close.MALFORMED, *wire.FINAL)
        for task in self.tasks.values():
            task.cut_off(str(why), self.entry.grace if may_return else 0)
        if why.code in (Close.GOODBYE, *wire.FINAL):
            self.left_at -= self.entry.grace

    async def listen(self, on_slots: Callable[[], object]) -> NoReturn:
        while True:
            match await self.channel.receive():
                case wire.Slots() as said:
                    self._declared, self._device = said.slots, said.device or self._device
                    on_slots()
                case wire.Result() as result:
                    await self._take_result(result)
                # What it says of any other id may have crossed a release, and is dropped.
                case wire.Progress() | wire.Text() | wire.Failed() as news if news.id in self.tasks:
                    self.tasks[news.id].hear(news)
                case wire.Hello():
                    raise Closed(Close.MALFORMED, "hello came twice")

    async def _take_result(self, result: wire.Result) -> None:
        task = self.tasks.get(result.id)
        if task and await task.expects(result):
            task.finish(result, await self.channel.blobs(result.sizes, self._bytes_came))
        else:
            await self.channel.skip(result.sizes)

    def _bytes_came(self) -> None:
        """Its other jobs' news may be waiting behind them."""
        for task in self.tasks.values():
            task.heard_at = time.monotonic()
