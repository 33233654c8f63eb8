"""One connection of a peer, as the server sees it. Nothing that the peer says is trusted."""

import asyncio
import time
from collections.abc import Callable
from itertools import takewhile
from typing import Any, NoReturn

from orchestrator.providers.remote import wire
from orchestrator.providers.remote.channel import Channel
from orchestrator.providers.remote.conduct import Conduct
from orchestrator.providers.remote.entry import RemoteEntry
from orchestrator.providers.remote.task import Task
from orchestrator.providers.remote.wire import Close, Closed
from orchestrator.providers.secrets import Scrubber
from orchestrator.routing.failover import CALLERS_FAULTS

LONGEST_LOADING = 600.0
# A change of slots may wake every worker in the fleet.
AFTER_SLOTS = 0.1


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
        self._why_left = ""
        self._device: str | None = None
        self._unready_since: float | None = None
        self._declare(hello)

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
    def connection(self) -> int:
        return self.hello.connection or 0

    @property
    def state(self) -> str:
        if self.left_at is not None:
            return "disconnected"
        if self.conduct.is_benched:
            return "benched"
        if self.tasks or self._declared:
            return "working" if self.tasks else "idle"
        is_late = time.monotonic() - (self._unready_since or 0) > LONGEST_LOADING
        return "down" if self._problem or is_late else "loading"

    @property
    def is_worth_waiting_for(self) -> bool:
        """Otherwise jobs go to the next tier, where refusals alone must not send them."""
        if self.state == "benched":
            return self.conduct.why_benched in CALLERS_FAULTS
        return self.state != "down"

    @property
    def does_well(self) -> bool:
        return self.state in ("idle", "working") and not self.conduct.is_failing

    def report(self) -> dict[str, Any]:
        return {
            "name": self.hello.name,
            "model": self.hello.model,
            "device": self._device,
            "provider": self.provider,
            "key_id": self.key_id,
            "state": self.state,
            "does_well": self.does_well,
            "error": self._problem
            or (self.conduct.why_benched if self.conduct.is_on_trial else None),
            "slots": min(self._declared, self.entry.max_slots),
            "running": len(self.tasks),
            "served": self.served,
        }

    def release(self, task_id: str) -> None:
        self.tasks.pop(task_id, None)
        self.channel.withdraw(task_id)
        self.channel.send(wire.Release(id=task_id))

    def left(self, why: Closed) -> None:
        self.left_at, self._why_left = time.monotonic(), str(why)
        if why.code == Close.MALFORMED:
            self.conduct.bench("a malformed message")
        for task in self.tasks.values():
            task.cut_off()

    def give_up(self) -> None:
        for task in self.tasks.values():
            task.give_up(self._why_left)

    async def listen(self, on_slots: Callable[[], object]) -> NoReturn:
        while True:
            match await self.channel.receive():
                case wire.Slots() as said:
                    self._declare(said)
                    on_slots()
                    await asyncio.sleep(AFTER_SLOTS)
                case wire.Result() as result:
                    await self._take_result(result)
                # What it says of any other id may have crossed a release, and is dropped.
                case wire.Progress() | wire.Text() | wire.Failed() as news if news.id in self.tasks:
                    self.tasks[news.id].hear(news)
                    self._heard_of(news.id)
                case wire.Hello():
                    raise Closed(Close.MALFORMED, "hello came twice")

    def _declare(self, said: wire.Hello | wire.Slots) -> None:
        self._declared, self._device = said.slots, said.device or self._device
        self._problem = said.problem and Scrubber(None).one_line(said.problem)
        self._unready_since = None if said.slots else self._unready_since or time.monotonic()

    def _heard_of(self, task_id: str) -> None:
        """Later jobs with no news yet are taken to wait behind that one."""
        for task in takewhile(lambda task: task.id != task_id, reversed(self.tasks.values())):
            if not task.has_news:
                task.heard_at = time.monotonic()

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
