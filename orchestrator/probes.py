"""How a health check or a scrape asks a database that may never answer."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import closing
from dataclasses import replace
from typing import Generic, TypeVar

from psycopg.conninfo import make_conninfo

from orchestrator.db.pool import Pool
from orchestrator.settings import Settings

T = TypeVar("T")
# Seconds that a caller waits for the answer.
PATIENCE = 3.0


class Probe(Generic[T]):
    """Asks on a connection of its own, after checking the schema.

    Callers share the question that is under way, so any number of them cost one connection.
    """

    def __init__(self, settings: Settings, ask: Callable[[Pool], T]) -> None:
        # Or a server that has vanished would hold the question up long after its replacement came.
        conninfo = make_conninfo(settings.conninfo, tcp_user_timeout=10_000)
        self._settings = replace(settings, conninfo=conninfo)
        self._ask = ask
        self._lock = threading.Lock()
        self._answer: Future[T] | None = None

    def start(self) -> Future[T]:
        with self._lock:
            if self._answer is None or self._answer.done():
                self._answer = Future()
                self._answer.set_running_or_notify_cancel()  # No one caller may cancel it.
                # An executor's thread would keep the process from exiting.
                threading.Thread(target=self._run, args=[self._answer], daemon=True).start()
            return self._answer

    def _run(self, answer: Future[T]) -> None:
        try:
            with closing(Pool(self._settings.start_database)) as pool:
                self._settings.verify(pool)
                answer.set_result(self._ask(pool))
        except Exception as error:
            answer.set_exception(error)
