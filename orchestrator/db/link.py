"""One of a worker's connections: opened on demand, and replaced after any error."""

import asyncio
from collections.abc import AsyncIterator
from typing import Any

import psycopg

from orchestrator.db import session
from orchestrator.db.connection import connect_async, hang_up, translated_errors
from orchestrator.db.query import Query, T
from orchestrator.domain import clock


class Link:
    def __init__(self, conninfo: str, timeout: float) -> None:
        self._conninfo = conninfo
        self._timeout = timeout
        self._connection: psycopg.AsyncConnection[Any] | None = None
        self._lock = asyncio.Lock()

    async def run(self, query: Query[T], timeout: float | None = None) -> T:
        timeout = timeout or self._timeout
        async with self._lock:
            is_new = self._connection is None
            self._connection = self._connection or await connect_async(self._conninfo, timeout)
            connection = self._connection
            watchdog = asyncio.get_running_loop().call_later(timeout, self.hang_up)
            try:
                if is_new or clock.is_stale():
                    set_up = session.set_up(connection)
                    set_up.read(await _run_on(connection, set_up))
                values = await _run_on(connection, query)
            except BaseException:
                await self.close()
                raise
            finally:
                watchdog.cancel()
        return query.read(values)

    async def can_listen(self) -> bool:
        """Not through a pooler in transaction mode."""
        backend_pid = await self.run(session.BACKEND_PID)
        assert self._connection is not None
        if session.is_direct(self._connection, backend_pid):
            return True
        links = self, Link(self._conninfo, self._timeout)
        try:
            pids = [await links[turn].run(session.BACKEND_PID) for turn in session.TURNS]
        finally:
            await links[1].close()
        return session.are_own(pids)

    async def notifications(self, seconds: float) -> AsyncIterator[psycopg.Notify]:
        """Yield what arrives for that long, on a link that has just run LISTEN."""
        assert self._connection is not None
        with translated_errors():
            async for notification in self._connection.notifies(timeout=seconds):
                yield notification

    def hang_up(self) -> None:
        if self._connection is not None:
            hang_up(self._connection)

    async def close(self) -> None:
        connection, self._connection = self._connection, None
        if connection is not None:
            await connection.close()


async def _run_on(connection: psycopg.AsyncConnection[Any], query: Query[Any]) -> list[Any]:
    with translated_errors():
        sql = session.text_of(query, connection)
        cursor = await connection.execute(sql, query.params, prepare=query.prepare)
        return [row[0] for row in await cursor.fetchall()] if session.has_rows(cursor) else []
