"""The worker that a server runs for its peers."""

import asyncio
from contextlib import suppress
from contextvars import Context
from typing import NoReturn
from uuid import uuid4

from orchestrator.db import peers as queries
from orchestrator.domain.errors import DatabaseError, OrchestratorError
from orchestrator.providers.remote import wire
from orchestrator.providers.remote.channel import Channel, Socket
from orchestrator.providers.remote.peer import Peer
from orchestrator.providers.remote.task import Task
from orchestrator.providers.remote.wire import Close, Closed
from orchestrator.settings import Settings
from orchestrator.worker.options import DEFAULT_LEASE, Options
from orchestrator.worker.patience import log
from orchestrator.worker.peers import replaced
from orchestrator.worker.runtime import Runtime
from orchestrator.worker.worker import Worker

# Less than a peer waits for its welcome.
PATIENCE = 10.0


class Reception(Worker):
    def __init__(self, settings: Settings) -> None:
        self._set_up(settings, Options(None, DEFAULT_LEASE, PATIENCE, None, for_peers=True))
        self._working: asyncio.Task[None] | None = None

    async def receive(self, key_id: str, provider: str, socket: Socket) -> NoReturn:
        """Serve one connection, until it raises `Closed`."""
        channel = Channel(socket, wire.FROM_PEER)
        hello = await _hello(channel)
        runtime = await self._started()
        peer = runtime.peers.join(key_id, provider, hello, channel)
        fields = {"peer": peer.label, "provider": provider}
        ending = Closed(Close.TRY_LATER, "the server is stopping")
        try:
            await self._welcome(runtime, peer)
            log.info("a peer connected", extra=fields)
            await channel.run(peer.listen(runtime.peers.changed))
        except Closed as closed:
            ending = closed
            raise
        finally:
            log.info("a peer left", extra=fields | {"why": str(ending)})
            runtime.peers.leave(peer, ending)

    def start(self) -> asyncio.Task[None]:
        if not self._working or self._working.done():
            # Not in the context of the request that happens to start it.
            self._working = asyncio.create_task(self._work(), context=Context())
        return self._working

    async def close(self) -> None:
        """Stores the results that have come, and leaves the other jobs for their peers to bring."""
        if self._working and not self._working.done():
            self.stop()
            await self._working

    async def _started(self) -> Runtime:
        working = self.start()
        with suppress(TimeoutError, DatabaseError):
            async with asyncio.timeout(PATIENCE):
                while not self._runtime and not working.done():  # noqa: ASYNC110
                    await asyncio.sleep(0.01)
            if (runtime := self._runtime) and not self._stops:
                await runtime.view.refresh()  # Its provider may have been added a moment ago.
                return runtime
        raise Closed(Close.TRY_LATER, "the server cannot use its database or its store")

    async def _work(self) -> None:
        try:
            await self.run_async()
        except OrchestratorError as error:
            log.error("cannot work for peers", extra={"error": str(error)})

    async def _welcome(self, runtime: Runtime, peer: Peer) -> None:
        """Its jobs come with it, from its last connection here or at any other server."""
        taken = await self._take_over(runtime, peer)
        peer.channel.silence = peer.entry.grace
        peer.channel.send(wire.Welcome(provider=peer.provider, silence=peer.entry.grace))
        holding = set(peer.hello.holding or ())
        for task_id in holding - {each.task for each in taken}:
            peer.release(task_id)
        seats = {}
        for each in taken:
            task = Task(each.task, peer.channel, age=each.age, is_held=each.task in holding)
            peer.tasks[task.id] = task
            seats[each.lease] = peer, task
        runtime.jobs.take_over(seats, runtime.view.providers[peer.provider])
        peer.is_welcomed = True
        runtime.peers.changed()

    async def _take_over(self, runtime: Runtime, peer: Peer) -> list[queries.Taken]:
        token, period = str(uuid4()), self._options.period
        query = queries.take_over(peer.identity, peer.connection, peer.provider, token, period)
        try:
            while (answer := await runtime.errands.run(query)).again:  # noqa: ASYNC110
                await asyncio.sleep(0.01)
            await runtime.view.learn({each.lease.lane for each in answer.taken})
        except DatabaseError:
            raise Closed(Close.TRY_LATER, "the server cannot use its database") from None
        if answer.is_stale:
            raise replaced()
        if peer.provider not in runtime.view.providers:
            raise Closed(Close.UNWANTED, "its provider was removed")
        return answer.taken


async def _hello(channel: Channel[wire.FromPeer]) -> wire.Hello:
    speaks = f"this server speaks version {wire.VERSION}"
    try:
        first = await channel.receive()
    except Closed as closed:
        if closed.code != Close.MALFORMED:
            raise
        raise Closed(Close.UNSUITABLE, f"{speaks}; {closed}") from None
    if not isinstance(first, wire.Hello) or first.version != wire.VERSION:
        raise Closed(Close.UNSUITABLE, f"{speaks}, which begins with a hello of that version")
    return first
