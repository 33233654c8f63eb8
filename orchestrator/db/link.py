"""One of a worker's connections: opened on demand, and replaced after any error."""

import asyncio
import os
import socket
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Any

import psycopg

from orchestrator.db.connection import SET_UP, allow_preparing, connect_async, translated_errors
from orchestrator.db.query import Query, T


class Link:
    def __init__(self, conninfo: str, timeout: float) -> None:
        self._conninfo = conninfo
        self._timeout = timeout
        self._connection: psycopg.AsyncConnection[Any] | None = None
        self._lock = asyncio.Lock()

    async def run(self, query: Query[T]) -> T:
        async with self._lock:
            is_new = self._connection is None
            connection = self._connection = self._connection or await connect_async(self._conninfo)
            watchdog = asyncio.get_running_loop().call_later(self._timeout, self.hang_up)
            try:
                with translated_errors():
                    if is_new:
                        allow_preparing(
                            connection, await (await connection.execute(SET_UP)).fetchone()
                        )
                    cursor = await connection.execute(
                        query.sql, query.params, prepare=query.prepare
                    )
                    rows = await cursor.fetchall() if cursor.rownumber == 0 else []
            except BaseException:
                await self.close()
                raise
            finally:
                watchdog.cancel()
        return query.read([row[0] for row in rows])

    async def notifications(self, seconds: float) -> AsyncIterator[psycopg.Notify]:
        """Yield what arrives for that long, on a link that has just run LISTEN."""
        assert self._connection is not None
        with translated_errors():
            async for notification in self._connection.notifies(timeout=seconds):
                yield notification

    def hang_up(self) -> None:
        """Fail the statement in flight. Cancelling it would need an answer from a silent server."""
        if self._connection is not None:
            with (
                suppress(OSError, psycopg.Error),
                socket.socket(fileno=os.dup(self._connection.fileno())) as wire,
            ):
                wire.shutdown(socket.SHUT_RDWR)

    async def close(self) -> None:
        connection, self._connection = self._connection, None
        if connection is not None:
            await connection.close()
