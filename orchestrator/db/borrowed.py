"""Runs a query inside the caller's own transaction, whichever library holds it."""

import inspect
import re
from collections.abc import Mapping
from typing import Any

import psycopg
from psycopg.rows import scalar_row

from orchestrator.db.query import Query, T


def is_async(connection: object) -> bool:
    """Whether the connection must be awaited. Raises TypeError for what is not a connection."""
    if _is_sqlalchemy(connection):
        return inspect.iscoroutinefunction(getattr(connection, "scalar"))  # noqa: B009
    if hasattr(connection, "cursor") and hasattr(connection, "commit"):
        return isinstance(connection, psycopg.AsyncConnection)
    raise TypeError(
        "connection must be a SQLAlchemy Session or Connection, a psycopg connection or "
        f"Django's connection, not {type(connection).__name__}"
    )


def run(connection: Any, query: Query[T]) -> T:
    if _is_sqlalchemy(connection):
        return query.read([connection.scalar(_as_text(query), query.params)])
    with connection.cursor() as cursor:
        cursor.execute(query.sql, query.params)
        row = cursor.fetchone()
    # The caller may have asked for rows as dictionaries.
    return query.read(list(row.values() if isinstance(row, Mapping) else row))


async def run_async(connection: Any, query: Query[T]) -> T:
    if _is_sqlalchemy(connection):
        return query.read([await connection.scalar(_as_text(query), query.params)])
    async with connection.cursor(row_factory=scalar_row) as cursor:
        await cursor.execute(query.sql, query.params)
        return query.read(await cursor.fetchall())


def _is_sqlalchemy(connection: object) -> bool:
    # By shape, to take scoped sessions too without importing SQLAlchemy for other callers.
    return hasattr(connection, "scalar")


def _as_text(query: Query[T]) -> Any:
    from sqlalchemy import text

    return text(re.sub(r"%\((\w+)\)s", r":\1", query.sql))
