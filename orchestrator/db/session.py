"""Suits a connection to what is behind it: PostgreSQL itself, or a pooler.

A pooler in transaction mode lends its sessions to others between statements. So nothing is set,
prepared or listened for there: it would be lost to us, and would stay for them.
"""

import time
from collections.abc import Sequence
from typing import Any

import psycopg

from orchestrator.db.query import Query, first, first_json
from orchestrator.domain import clock

Connection = psycopg.Connection[Any] | psycopg.AsyncConnection[Any]

BACKEND_PID: Query[int] = Query("SELECT pg_backend_pid()", first)
# Which of two connections asks for it next. No pooler's way of dealing out sessions has this beat.
TURNS = (0, 0, 1, 0, 1, 1, 0, 1) * 2
_ONLY_WHEN_ASKED = 2**62
# Claims and cancels rely on READ COMMITTED, whatever the database's own default.
_SET_UP = """
    SELECT json_build_object(
        'pid', pg_backend_pid(), 'time', extract(epoch FROM clock_timestamp()),
        'isolation', CASE
            WHEN pg_backend_pid() <> %(pid)s THEN current_setting('default_transaction_isolation')
            ELSE set_config('default_transaction_isolation', 'read committed', false) END)::text"""
_ISOLATE = "SET TRANSACTION ISOLATION LEVEL READ COMMITTED; "


def set_up(connection: Connection) -> Query[None]:
    """For a new connection, and again whenever the `clock` is stale."""
    asked_at = time.time()

    def take_up(rows: list[str]) -> None:
        found = first_json(rows)
        clock.learn(found["time"], asked_at)
        if is_direct(connection, found["pid"]):
            connection.prepare_threshold = _ONLY_WHEN_ASKED
        elif found["isolation"] != "read committed":
            _bind_values_here(connection)

    return Query(_SET_UP, take_up, {"pid": connection.info.backend_pid})


def is_direct(connection: Connection, backend_pid: int) -> bool:
    """A pooler shows in a process id of its own making."""
    return backend_pid == connection.info.backend_pid


def are_own(backend_pids: Sequence[int]) -> bool:
    """Whether each connection kept a session to itself through `TURNS`."""
    return len(set(zip(TURNS, backend_pids, strict=True))) == len(set(backend_pids)) == 2


def text_of(query: Query[Any], connection: Connection) -> str:
    binds_here = connection.cursor_factory in (psycopg.ClientCursor, psycopg.AsyncClientCursor)
    return _ISOLATE + query.sql if binds_here and query.in_transaction else query.sql


def has_rows(cursor: psycopg.Cursor[Any] | psycopg.AsyncCursor[Any]) -> bool:
    """Moves past the result of what `text_of` added."""
    if cursor.statusmessage == "SET":
        cursor.nextset()
    return cursor.rownumber == 0


def _bind_values_here(connection: Connection) -> None:
    """Only then can two statements go in one message. In two, a frozen worker could hold a lock."""
    if isinstance(connection, psycopg.AsyncConnection):
        connection.cursor_factory = psycopg.AsyncClientCursor
    else:
        connection.cursor_factory = psycopg.ClientCursor
