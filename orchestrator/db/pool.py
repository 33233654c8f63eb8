"""The client's connections.

psycopg's own pool connects in the background, so an unreachable database shows as a long wait
that names no cause. This one connects in the caller's thread, and only when it must.
"""

import threading
from collections.abc import Callable
from typing import Any

import psycopg

from orchestrator.db import session
from orchestrator.db.connection import connect, translated_errors
from orchestrator.db.query import Query, T
from orchestrator.domain import clock
from orchestrator.domain.per_process import PerProcess

POOL_SIZE = 8


class Pool:
    def __init__(self, conninfo: Callable[[], str]) -> None:
        self._conninfo = conninfo
        # After a fork, closing the parent's would end its sessions.
        self._idle: PerProcess[list[psycopg.Connection[Any]]] = PerProcess(list)
        self._slots = PerProcess(lambda: threading.Semaphore(POOL_SIZE))

    def run(self, query: Query[T]) -> T:
        with self._slots.get():
            idle = self._take_idle()
            connection = idle or connect(self._conninfo())
            try:
                if idle is None or clock.is_stale():
                    set_up = session.set_up(connection)
                    set_up.read(run_on(connection, set_up))
                values = run_on(connection, query)
            except BaseException:
                connection.close()
                raise
            self._idle.get().append(connection)
        return query.read(values)

    def close(self) -> None:
        while connection := self._pop():
            connection.close()

    def _take_idle(self) -> psycopg.Connection[Any] | None:
        while connection := self._pop():
            if _is_open(connection):
                return connection
            connection.close()
        return None

    def _pop(self) -> psycopg.Connection[Any] | None:
        try:
            return self._idle.get().pop()
        except IndexError:
            return None


def run_on(connection: psycopg.Connection[Any], query: Query[Any]) -> list[Any]:
    with translated_errors():
        sql = session.text_of(query, connection)
        cursor = connection.execute(sql, query.params, prepare=query.prepare)
        return [row[0] for row in cursor.fetchall()] if session.has_rows(cursor) else []


def _is_open(connection: psycopg.Connection[Any]) -> bool:
    """Notice a restart before sending: afterwards, nobody can tell whether a write was made."""
    try:
        connection.pgconn.consume_input()  # The server's last message.
        connection.pgconn.consume_input()  # The end of the stream.
    except psycopg.OperationalError:
        return False
    return True
