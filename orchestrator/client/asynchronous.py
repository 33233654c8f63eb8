"""The client for asyncio. It is `Client` on a few threads, so the logic exists once."""

import asyncio
import builtins
import os
from collections.abc import AsyncIterator, Callable, Coroutine, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from contextvars import copy_context
from functools import partial, wraps
from typing import Any, Concatenate, ParamSpec, Self, TypeVar, Unpack

from orchestrator.client.backend import Backend
from orchestrator.client.client import Client
from orchestrator.client.enqueue import Enqueue
from orchestrator.client.wait import Jobs, Wait, Waiter, Wake, checked_ids
from orchestrator.client.watch import Watch
from orchestrator.db import borrowed
from orchestrator.db.pool import POOL_SIZE
from orchestrator.domain.event import Event
from orchestrator.domain.generation import Generation
from orchestrator.domain.ids import ANY_OWNER, JobId, Scope, scope
from orchestrator.domain.request import JobOptions, JobRequest

P = ParamSpec("P")
T = TypeVar("T")


def _threaded(
    method: Callable[Concatenate[Client, P], T], *, store: bool = False
) -> Callable[Concatenate["AsyncClient", P], Coroutine[Any, Any, T]]:
    async def call(self: "AsyncClient", /, *args: P.args, **kwargs: P.kwargs) -> T:
        return await self._in_thread(partial(method, self._client, *args, **kwargs), store=store)

    return wraps(method)(call)


class AsyncClient:
    """Has the methods of `Client`, and never blocks its event loop. A wait holds no thread."""

    def __init__(
        self,
        database_url: str | None = None,
        storage_url: str | None = None,
        *,
        home: str | os.PathLike[str] | None = None,
    ) -> None:
        self._client = Client(database_url, storage_url, home=home)
        self._threads: dict[tuple[int, bool], ThreadPoolExecutor] = {}

    get = _threaded(Client.get)
    list = _threaded(Client.list)
    waiting_for = _threaded(Client.waiting_for)
    cancel = _threaded(Client.cancel)
    retry = _threaded(Client.retry, store=True)
    cancel_many = _threaded(Client.cancel_many)
    retry_many = _threaded(Client.retry_many, store=True)
    erase = _threaded(Client.erase, store=True)
    estimate = _threaded(Client.estimate)
    place_in_line = _threaded(Client.place_in_line)
    usage = _threaded(Client.usage)
    limits = _threaded(Client.limits)
    set_limits = _threaded(Client.set_limits)
    disable_provider = _threaded(Client.disable_provider)
    enable_provider = _threaded(Client.enable_provider)
    reset_provider = _threaded(Client.reset_provider)
    create_key = _threaded(Client.create_key)
    list_keys = _threaded(Client.list_keys)
    revoke_key = _threaded(Client.revoke_key)
    read = _threaded(Client.read, store=True)
    url = _threaded(Client.url, store=True)

    async def enqueue(
        self, prompt: str, *, connection: Any = None, **options: Unpack[JobOptions]
    ) -> Generation:
        return (await self.enqueue_many([{"prompt": prompt, **options}], connection=connection))[0]

    async def enqueue_many(
        self, requests: Iterable[JobRequest], *, connection: Any = None
    ) -> builtins.list[Generation]:
        store = _may_have_inputs(requests)
        if connection is None:
            return await self._in_thread(partial(self._client.enqueue_many, requests), store=store)
        if not borrowed.is_async(connection):
            raise TypeError("AsyncClient needs an async connection; use Client with this one")
        enqueue = await self._in_thread(
            partial(Enqueue, self._client._backend, requests), store=store
        )
        result = await borrowed.run_async(connection, enqueue.query())
        return await self._in_thread(partial(enqueue.finish, result), store=store)

    async def wait(
        self, job_id: JobId, timeout: float | None = None, *, owner: Scope = ANY_OWNER
    ) -> Generation:
        [job] = [job async for job in self.as_completed([job_id], timeout, owner=owner)]
        return job

    async def wait_many(
        self, job_ids: Jobs, timeout: float | None = None, *, owner: Scope = ANY_OWNER
    ) -> builtins.list[Generation]:
        ids = checked_ids(job_ids)
        finished = {job.id: job async for job in self.as_completed(ids, timeout, owner=owner)}
        return [finished[job_id] for job_id in ids]

    def as_completed(
        self, job_ids: Jobs, timeout: float | None = None, *, owner: Scope = ANY_OWNER
    ) -> AsyncIterator[Generation]:
        return self._sleep_through(
            partial(Wait, self._client._backend, job_ids, scope(owner), timeout)
        )

    def events(
        self, job_id: JobId, timeout: float | None = None, *, owner: Scope = ANY_OWNER
    ) -> AsyncIterator[Event]:
        return self._sleep_through(
            partial(Watch, self._client._backend, job_id, scope(owner), timeout)
        )

    async def close(self) -> None:
        await self._in_thread(self._client.close)
        for store in (False, True):
            if threads := self._threads.pop((os.getpid(), store), None):
                threads.shutdown(wait=False)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *error: object) -> None:
        await self.close()

    async def _with_backend(self, work: Callable[[Backend], T], *, store: bool = False) -> T:
        """For the HTTP service, whose own statements share this client's connections."""
        return await self._in_thread(partial(work, self._client._backend), store=store)

    async def _sleep_through(self, start: Callable[[Wake], Waiter[T]]) -> AsyncIterator[T]:
        woken = asyncio.Event()
        loop = asyncio.get_running_loop()

        def wake() -> None:
            with suppress(RuntimeError):  # The loop was closed with this wait unfinished.
                loop.call_soon_threadsafe(woken.set)

        with start(wake) as waiter:
            while True:
                woken.clear()
                for item in await self._in_thread(waiter.collect):
                    yield item
                if not waiter.pending:
                    return
                pause = waiter.pause()
                with suppress(TimeoutError):
                    await asyncio.wait_for(woken.wait(), pause)

    async def _in_thread(self, work: Callable[[], T], *, store: bool = False) -> T:
        """Work on the `store` has threads of its own, so that its outage holds up nothing else."""
        # By process, because an executor that was used before a fork never runs anything after.
        which = os.getpid(), store
        if which not in self._threads:
            self._threads[which] = ThreadPoolExecutor(POOL_SIZE * 2, "orchestrator-client")
        context = copy_context()  # It holds the caller's span.
        return await asyncio.get_running_loop().run_in_executor(
            self._threads[which], context.run, work
        )


def _may_have_inputs(requests: Iterable[JobRequest]) -> bool:
    """A batch is not looked through, since that would block the loop."""
    match requests:
        case [dict() as only]:
            return bool(only.get("inputs"))
    return True
