"""Runs a worker in this process, or one in each of several."""

import multiprocessing
import signal
import threading
import time
from contextlib import suppress
from dataclasses import dataclass, replace
from multiprocessing import resource_tracker
from multiprocessing.connection import Connection, wait
from typing import Any

import uvloop

from orchestrator.cli.daemon import set_up_daemon
from orchestrator.cli.logs import log_to_stderr
from orchestrator.domain.errors import OrchestratorError
from orchestrator.worker.patience import log
from orchestrator.worker.worker import STOP_SIGNALS, Worker

RESTART_AFTER = 1.0


@dataclass(frozen=True)
class Plan:
    # Those of `Worker`.
    options: dict[str, Any]
    drain: bool
    log_level: int

    def worker(self) -> Worker:
        set_up_daemon("worker", self.log_level)
        return Worker(**self.options)

    def for_process(self, number: int) -> "Plan":
        port = self.options["metrics_port"]
        return replace(self, options=self.options | {"metrics_port": port and port + number})


class Supervisor:
    """Replaces a process that crashes. An expected error in one stops them all, and is raised."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._children: dict[Connection, tuple[int, Any]] = {}
        self._signals = 0
        self._error: OrchestratorError | None = None

    def run(self, count: int) -> None:
        log_to_stderr(self._plan.log_level)
        for number in STOP_SIGNALS:
            if signal.getsignal(number) != signal.SIG_IGN:
                signal.signal(number, lambda *_: self._on_signal())
        for place in range(count):
            self._start(place)
        while self._children:
            ended = wait(list(self._children))
            self._reap(next(line for line in self._children if line in ended))
        if self._error:
            raise self._error

    def _start(self, place: int) -> None:
        ours, theirs = multiprocessing.Pipe()
        arguments = self._plan.for_process(place), theirs
        process = multiprocessing.get_context("spawn").Process(target=_work, args=arguments)
        resource_tracker.ensure_running()  # Or starting it would undo the mask.
        # The child inherits the mask, and so hears no signal before it can ignore them.
        signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
        try:
            with theirs:
                process.start()
        finally:
            signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
        self._children[ours] = place, process
        self._tell_if_stopping()

    def _on_signal(self) -> None:
        self._signals += 1
        self._tell_if_stopping()

    def _tell_if_stopping(self) -> None:
        """As with one process, only a second signal gives up the calls in flight."""
        for line in list(self._children) if self._signals or self._error else ():
            with suppress(OSError):
                line.send(self._signals > 1)

    def _reap(self, line: Connection) -> None:
        place, process = self._children.pop(line)
        with line, suppress(EOFError, OSError):
            error = line.recv()
            self._error = self._error or error
        process.join()
        if process.exitcode:
            log.error("a worker process died", extra={"pid": process.pid, "code": process.exitcode})
            if self._signals or self._error:
                self._error = self._error or OrchestratorError(
                    "a worker process died as it stopped"
                )
            else:
                time.sleep(RESTART_AFTER)
                self._start(place)
        self._tell_if_stopping()


def _work(plan: Plan, parent: Connection) -> None:
    # A terminal or systemd signals every process, and the parent's word would then be a second.
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
    try:
        worker = plan.worker()
        threading.Thread(target=_obey, args=(parent, worker), daemon=True).start()
        uvloop.run(worker.run_async(drain=plan.drain))
    except OrchestratorError as error:
        parent.send(error)


def _obey(parent: Connection, worker: Worker) -> None:
    """Each message says to stop, and whether to do so now. So does the parent's death."""
    with suppress(EOFError, OSError):
        parent.poll(None)
    worker.stop()
    with suppress(EOFError, OSError):
        while not parent.recv():
            pass
        worker.stop(now=True)
