"""The client's connections.

psycopg's own pool connects in the background, so an unreachable database shows as a long wait
that names no cause. This one connects in the caller's thread, and only when it must.
"""

import os
import threading
from collections.abc import Callable
from typing import Any

import psycopg

from orchestrator.db.connection import connect, translated_errors
from orchestrator.db.query import Query, T

POOL_SIZE = 8


class Pool:
    def __init__(self, conninfo: Callable[[], str]) -> None:
        self._conninfo = conninfo
        self._idle: list[psycopg.Connection[Any]] = []
        self._slots = threading.Semaphore(POOL_SIZE)
        self._pid = os.getpid()

    def run(self, query: Query[T]) -> T:
        self._leave_parents_connections()
        with self._slots, translated_errors():
            connection = self._take()
            try:
                cursor = connection.execute(query.sql, query.params, prepare=query.prepare)
                values = [row[0] for row in cursor.fetchall()] if cursor.rownumber == 0 else []
            except BaseException:
                connection.close()
                raise
            self._idle.append(connection)
        return query.read(values)

    def close(self) -> None:
        self._leave_parents_connections()
        while connection := self._pop():
            connection.close()

    def _take(self) -> psycopg.Connection[Any]:
        while connection := self._pop():
            if _is_open(connection):
                return connection
            connection.close()
        return connect(self._conninfo())

    def _pop(self) -> psycopg.Connection[Any] | None:
        try:
            return self._idle.pop()
        except IndexError:
            return None

    def _leave_parents_connections(self) -> None:
        # After a fork, closing them would end the parent's sessions.
        if self._pid != os.getpid():
            self._idle, self._slots = [], threading.Semaphore(POOL_SIZE)
            self._pid = os.getpid()


def _is_open(connection: psycopg.Connection[Any]) -> bool:
    """Notice a restart before sending: afterwards, nobody can tell whether a write was made."""
    try:
        connection.pgconn.consume_input()  # The server's last message.
        connection.pgconn.consume_input()  # The end of the stream.
    except psycopg.OperationalError:
        return False
    return True
