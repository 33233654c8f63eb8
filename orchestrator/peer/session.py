"""A peer's life: it connects, takes jobs, and connects again whenever the line drops."""

import asyncio
import random
import secrets
import signal
import time
from typing import NoReturn

from orchestrator.domain.errors import ConfigError
from orchestrator.peer.dialling import Socket, dial
from orchestrator.peer.engine import Engine, Spec
from orchestrator.peer.holdings import Holdings
from orchestrator.providers.remote import wire
from orchestrator.providers.remote.channel import Channel
from orchestrator.providers.remote.entry import MAX_SLOTS
from orchestrator.providers.remote.wire import Close, Closed
from orchestrator.worker.patience import log, wait_for

FIRST_PAUSE = 0.1
# While it holds jobs, it must be back well within the grace period.
LONGEST_PAUSE, LONGEST_PAUSE_WITH_JOBS = 10.0, 1.0
# A connection that lasts this long starts the back-off afresh.
STEADY = 5.0


class Session:
    def __init__(self, url: str, key: str, spec: Spec, name: str, slots: int | None) -> None:
        self._url, self._key = url, key
        self._id = secrets.token_hex(16)
        self._name, self._model = name, spec.model
        self._wanted_slots = slots
        self._engine = Engine(spec, self._declare)
        self._holdings = Holdings(self._engine)
        self._channel: Channel[wire.FromServer] | None = None
        self._socket: Socket | None = None
        self._declared = wire.Slots(slots=0)
        self._connections = 0
        self._silence = 0.0
        self._dropped_at: float | None = None
        self._stops = 0
        self._stopping = asyncio.Event()

    async def run(self) -> None:
        """Until a signal, and then until its jobs are delivered. Raises `ConfigError`."""
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            if signal.getsignal(number) != signal.SIG_IGN:
                asyncio.get_running_loop().add_signal_handler(number, self.stop)
        duties = (self._stay_connected(), self._tend(), self._send_news(), self._until_stopped())
        tasks = list(map(asyncio.create_task, duties))
        try:
            ended, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            if socket := self._socket:
                await socket.say_goodbye()
            ended.pop().result()
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
            await self._holdings.close()
            await self._engine.close()
        log.info("stopped")

    def stop(self) -> None:
        """A second call gives up its jobs."""
        self._stops += 1
        self._stopping.set()
        self._declare()

    async def _until_stopped(self) -> None:
        await self._stopping.wait()
        log.info("finishing the jobs in flight", extra={"running": len(self._holdings.ids)})
        while self._stops < 2 and self._holdings.ids and not self._is_given_up_on():
            await wait_for(self._holdings.is_empty, 0.1)

    def _is_given_up_on(self) -> bool:
        since = self._dropped_at
        return since is not None and time.monotonic() - since > 2 * self._silence

    async def _tend(self) -> NoReturn:
        while True:
            await self._engine.tend()

    async def _send_news(self) -> NoReturn:
        while True:
            await self._holdings.send_news()

    async def _stay_connected(self) -> NoReturn:
        pause, complaint = FIRST_PAUSE, ""
        while True:
            began = time.monotonic()
            try:
                await self._converse()
            except Closed as closed:
                # A mistake in the routes file must not end machines that nobody attends.
                if closed.code in wire.FINAL or (
                    closed.code == Close.UNWANTED and not self._silence
                ):
                    raise ConfigError(f"the server refused this peer: {closed}") from None
                if str(closed) != complaint or self._dropped_at is None:
                    log.warning("connecting again", extra={"error": (complaint := str(closed))})
            self._dropped_at = self._dropped_at or time.monotonic()
            longest = LONGEST_PAUSE_WITH_JOBS if self._holdings.ids else LONGEST_PAUSE
            pause = FIRST_PAUSE if time.monotonic() - began > STEADY else min(pause * 2, longest)
            await asyncio.sleep(pause * random.uniform(0.5, 1))

    async def _converse(self) -> NoReturn:
        async with dial(self._url, self._key) as socket:
            channel = Channel(socket, wire.FROM_SERVER)
            await socket.send(self._hello().model_dump_json())
            welcome = await channel.receive()
            if not isinstance(welcome, wire.Welcome):
                raise Closed(Close.MALFORMED, "the server sent no welcome")
            log.info("connected", extra={"provider": welcome.provider, "peer": self._name})
            self._silence = channel.silence = welcome.silence
            self._channel, self._socket, self._dropped_at = channel, socket, None
            if self._declared.slots:
                log.info("taking jobs", extra={"slots": self._declared.slots})
            self._holdings.attach(channel)
            self._declare()
            try:
                await channel.run(self._listen(channel))
            finally:
                self._channel = self._socket = None
                self._holdings.attach(None)

    async def _listen(self, channel: Channel[wire.FromServer]) -> NoReturn:
        while True:
            match await channel.receive():
                case wire.Job() as job:
                    sizes = [*(each.size for each in job.inputs), *filter(None, [job.mask_size])]
                    self._holdings.start(job, await channel.blobs(sizes, lambda: None))
                case wire.Release(id=task_id):
                    self._holdings.release(task_id)

    def _hello(self) -> wire.Hello:
        self._declared = self._offer()
        self._connections += 1
        return wire.Hello(
            version=wire.VERSION,
            session=self._id,
            connection=self._connections,
            name=self._name,
            model=self._model,
            holding=self._holdings.ids,
            **self._declared.model_dump(exclude={"type"}),
        )

    def _offer(self) -> wire.Slots:
        able, problem = 0 if self._stops else self._engine.slots, self._engine.problem
        slots = able and min(self._wanted_slots or able, MAX_SLOTS)
        return wire.Slots(
            slots=slots, device=self._engine.device, problem=problem and problem[:2000]
        )

    def _declare(self) -> None:
        if self._channel and (offer := self._offer()) != self._declared:
            self._declared = offer
            self._channel.send(offer)
            log.info(
                "taking jobs" if offer.slots else "taking no jobs", extra={"slots": offer.slots}
            )
