"""The worker, as Python code runs it."""

import asyncio
import os
import signal
import threading
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Sequence
from contextlib import (
    AbstractAsyncContextManager,
    asynccontextmanager,
    closing,
    nullcontext,
    suppress,
)
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

import uvloop

from orchestrator import tracing
from orchestrator.db import fleet, jobs
from orchestrator.db.pool import Pool
from orchestrator.domain.errors import (
    ConfigError,
    DatabaseError,
    Stalled,
    StorageError,
    unknown_name,
)
from orchestrator.domain.generation import Generation
from orchestrator.domain.ids import checked_id, not_found
from orchestrator.settings import Settings
from orchestrator.storage.location import open_store
from orchestrator.worker import endings
from orchestrator.worker.one_job import OneJob, claim_any
from orchestrator.worker.options import DEFAULT_LEASE, DEFAULT_METRICS_HOST, Options
from orchestrator.worker.patience import Trouble, log, wait_for
from orchestrator.worker.runtime import Runtime

if TYPE_CHECKING:
    from orchestrator.worker.monitor import Monitor

T = TypeVar("T")
STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)


class Worker:
    """Claims and runs jobs. Without arguments, its settings come from the environment.

    `grace` is how many seconds a stop waits for calls in flight; None waits for all of them.
    `local` names the local providers whose models it loads. With `metrics_port`, `run` serves
    /metrics, /healthz and /readyz there.
    """

    def __init__(
        self,
        database_url: str | None = None,
        storage_url: str | None = None,
        *,
        home: str | os.PathLike[str] | None = None,
        concurrency: int | None = None,
        lease: float = DEFAULT_LEASE,
        grace: float | None = None,
        routes: Sequence[str] | None = None,
        local: Sequence[str] | None = None,
        metrics_port: int | None = None,
        metrics_host: str = DEFAULT_METRICS_HOST,
    ) -> None:
        options = Options(
            concurrency,
            lease,
            grace,
            _names(routes) or None,
            _names(local),
            metrics_port,
            metrics_host,
        )
        self._set_up(Settings.load(database_url, storage_url, home), options)

    def _set_up(self, settings: Settings, options: Options) -> None:
        self._settings, self._options = settings, options
        self._stops = 0
        # Set while it is at work.
        self._runtime: Runtime | None = None
        self._on_stop: Callable[[], object] | None = None

    def run(self, *, drain: bool = False) -> None:
        """Work until `stop`, SIGTERM or SIGINT; with `drain`, until no job is left.

        Raises `Stalled` where a drain is left with jobs that wait on a person.
        """
        self._block(self.run_async(drain=drain), handle_signals=True)

    def process_one(self, job_id: str | None = None) -> Generation | None:
        """Take that job, or the next ready one, through its failovers to its end.

        Returns None if no job was ready. Raises `Stalled`, and leaves the job queued, where all
        of its members are down.
        """
        return self._block(self.process_one_async(job_id), handle_signals=False)

    def stop(self, *, now: bool = False) -> None:
        """Stop claiming, from any thread. `now`, or a second call, gives up calls in flight too."""
        self._stops += 2 if now else 1
        if on_stop := self._on_stop:
            with suppress(RuntimeError):  # The run has just ended, and its loop with it.
                on_stop()

    async def run_async(self, *, drain: bool = False) -> None:
        since = time.monotonic()
        async with (
            self._monitor() as monitor,
            self._running(visible=True, patient=not drain, monitor=monitor) as runtime,
        ):

            async def step() -> float | None:
                runtime.wake.before_claim()
                try:
                    pause = await runtime.claimer.claim()
                finally:
                    runtime.wake.after_claim(jobs_wait=drain or runtime.claimer.left_jobs)
                if not drain or not pause or runtime.jobs:
                    return pause
                return None if await endings.is_drained(runtime, since) else endings.POLL

            log.info("started", extra={"worker": runtime.name})
            await self._repeat(runtime, step)
        log.info("stopped", extra={"worker": runtime.name})

    async def process_one_async(self, job_id: str | None = None) -> Generation | None:
        job_id = None if job_id is None else checked_id(job_id)
        async with self._running(visible=False, patient=False) as runtime:
            job_id = job_id or await claim_any(runtime)
            if job_id is None:
                return None
            await self._repeat(runtime, OneJob(runtime, job_id).advance)
            await runtime.finish_jobs()
            for job in await runtime.errands.run(jobs.get([job_id], None)):
                return job
        raise not_found(job_id)

    async def _repeat(self, runtime: Runtime, step: Callable[[], Awaitable[float | None]]) -> None:
        """Run a step, and pause as long as it says, until it says None or the worker is stopped."""
        trouble = Trouble("claiming")
        while not self._stops:
            runtime.wake.clear()
            try:
                pause = await step()
            except (DatabaseError, StorageError) as error:
                await trouble.pause_after(error)
                continue
            trouble.over()
            if pause is None:
                return
            if pause:
                await wait_for(runtime.wake, pause)

    def _monitor(self) -> AbstractAsyncContextManager["Monitor | None"]:
        host, port = self._options.metrics_host, self._options.metrics_port
        if port is None:
            return nullcontext()
        from orchestrator.worker.monitor import Monitor

        return Monitor(host, port, self._settings, lambda: bool(self._runtime and not self._stops))

    @asynccontextmanager
    async def _running(
        self, *, visible: bool, patient: bool, monitor: "Monitor | None" = None
    ) -> AsyncIterator[Runtime]:
        """A patient worker waits for the database and the store. Another raises at once."""
        self._options.allow_enough_sockets()
        conninfo = await asyncio.to_thread(self._settings.start_database)
        store = await asyncio.to_thread(open_store, self._settings.storage_url)
        runtime = Runtime(conninfo, store, self._options, for_one_job=not visible)
        if monitor:
            monitor.watch(runtime)
        if tracing.has_provider():
            from orchestrator.worker.spans import Spans

            runtime.jobs.observers.append(Spans())

        def on_stop() -> None:
            runtime.begin_stop()
            if self._stops > 1:
                runtime.end_grace()

        self._on_stop = partial(asyncio.get_running_loop().call_soon_threadsafe, on_stop)
        try:
            prepare = partial(self._prepare, runtime, conninfo, visible)
            await (self._repeat(runtime, prepare) if patient else prepare())
            runtime.start_duties()
            self._runtime = runtime
            try:
                yield runtime
            except Stalled:
                await runtime.finish_jobs()
                raise
            await runtime.finish_jobs()
        finally:
            self._runtime = None
            await runtime.close()
            self._stops, self._on_stop = 0, None

    async def _prepare(self, runtime: Runtime, conninfo: str, visible: bool) -> None:
        try:
            with closing(Pool(lambda: conninfo)) as pool:
                await asyncio.to_thread(self._settings.verify, pool)
            await runtime.objects.prove_writable()
            await _check_routes(runtime, self._options.routes or [])
            if self._options.local:
                runtime.models.check_names((await runtime.errands.run(fleet.read())).providers)
            runtime.check_in.visible = visible
            await runtime.check_in.check_in()
        except DatabaseError:
            # Other workers were cut off too, and must get time to renew their leases.
            runtime.reclaim.reconnected = True
            raise

    def _block(self, work: Coroutine[Any, Any, T], *, handle_signals: bool) -> T:
        with asyncio.Runner(loop_factory=uvloop.new_event_loop) as runner:
            if not handle_signals or threading.current_thread() is not threading.main_thread():
                return runner.run(work)
            handlers = {number: signal.getsignal(number) for number in STOP_SIGNALS}
            if handlers[signal.SIGHUP] == signal.SIG_IGN:  # Under nohup.
                del handlers[signal.SIGHUP]
            try:
                for number in handlers:
                    signal.signal(number, lambda *_: self.stop())
                return runner.run(work)
            finally:
                for number, handler in handlers.items():
                    signal.signal(number, handler)


def _names(given: Sequence[str] | None) -> list[str]:
    return [given] if isinstance(given, str) else list(given or [])


async def _check_routes(runtime: Runtime, names: list[str]) -> None:
    """Refuse a misspelt route. A removed one is fine: its old jobs may still need a worker."""
    known = await runtime.errands.run(fleet.route_names()) if names else []
    for name in names:
        if known and name not in known:
            raise ConfigError(unknown_name("route", name, known))
