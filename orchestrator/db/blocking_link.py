"""A connection for a thread that listens. As on a worker's `Link`, each statement has a limit."""

import threading
from collections.abc import Iterator
from contextlib import closing

import psycopg

from orchestrator.db import session
from orchestrator.db.connection import connect, hang_up, translated_errors
from orchestrator.db.pool import run_on
from orchestrator.db.query import Query, T


class BlockingLink:
    def __init__(self, conninfo: str, timeout: float) -> None:
        self._conninfo = conninfo
        self._timeout = timeout
        self._connection = connect(conninfo)

    def run(self, query: Query[T]) -> T:
        watchdog = threading.Timer(self._timeout, hang_up, [self._connection])
        watchdog.start()
        try:
            return query.read(run_on(self._connection, query))
        finally:
            watchdog.cancel()

    def can_listen(self) -> bool:
        """Not through a pooler in transaction mode."""
        if session.is_direct(self._connection, self.run(session.BACKEND_PID)):
            return True
        with closing(BlockingLink(self._conninfo, self._timeout)) as other:
            links = self, other
            return session.are_own([links[turn].run(session.BACKEND_PID) for turn in session.TURNS])

    def notifications(self, seconds: float) -> Iterator[psycopg.Notify]:
        with translated_errors():
            yield from self._connection.notifies(timeout=seconds)

    def close(self) -> None:
        self._connection.close()
