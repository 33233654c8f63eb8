"""Opens connections, and translates psycopg's errors."""

import math
import os
import re
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any
from weakref import WeakSet

import psycopg
from psycopg.conninfo import conninfo_to_dict, make_conninfo, timeout_from_conninfo

from orchestrator.domain.errors import ConfigError, DatabaseError

# No prepared statements, for poolers in transaction mode. The functions cache their own plans.
_OPTIONS: dict[str, Any] = {"autocommit": True, "prepare_threshold": None}
_DEFAULTS = {
    "fallback_application_name": "orchestrator",
    "client_encoding": "UTF8",
    "keepalives_idle": "15",
    "keepalives_interval": "5",
    "keepalives_count": "3",
}
_opened: WeakSet[psycopg.BaseConnection[Any]] = WeakSet()


class DataRefused(DatabaseError):
    """PostgreSQL refused the values themselves, so sending them again cannot help."""


def conninfo_from_url(url: str) -> str:
    plain, found = re.subn(r"^postgres(ql)?(\+\w+)?://", "postgresql://", url)
    if not found:
        raise ConfigError("the database URL must start with postgresql://")
    try:
        given = conninfo_to_dict(plain)
    except psycopg.ProgrammingError:
        given = None
    # Both libpq's complaint and a failed look-up of such a host would quote the password.
    if given is None or "@" in str(given.get("host", "")):
        raise ConfigError(
            "the database URL cannot be parsed; check its options, "
            "and percent-encode special characters in the password"
        )
    return conninfo_from_parts(**given)


def conninfo_from_parts(**parts: Any) -> str:
    timeout = os.environ.get("PGCONNECT_TIMEOUT", "10")
    return make_conninfo(**{"connect_timeout": timeout, **_DEFAULTS, **parts})


@contextmanager
def translated_errors() -> Iterator[None]:
    try:
        yield
    except psycopg.Error as error:
        cause = error.diag.message_primary or str(error).partition("\n")[0]
        if isinstance(error, psycopg.DataError | psycopg.errors.ProgramLimitExceeded):
            raise DataRefused(f"PostgreSQL refused a value: {cause}") from error
        raise DatabaseError(f"PostgreSQL: {cause}") from error


def connect(conninfo: str) -> psycopg.Connection[Any]:
    with translated_errors():
        connection = psycopg.connect(conninfo, **_OPTIONS)
    _opened.add(connection)
    return connection


async def connect_async(conninfo: str, timeout: float) -> psycopg.AsyncConnection[Any]:
    """`timeout` is for each address, so that a silent primary leaves time for its standby."""
    with translated_errors():
        seconds = min(timeout_from_conninfo(conninfo_to_dict(conninfo)), math.ceil(timeout))
        connection = await psycopg.AsyncConnection.connect(
            conninfo, connect_timeout=seconds, **_OPTIONS
        )
    _opened.add(connection)
    return connection


def hang_up(connection: psycopg.BaseConnection[Any]) -> None:
    """Fail the statement in flight. Cancelling it would need an answer from a silent server."""
    with (
        suppress(OSError, psycopg.Error),
        socket.socket(fileno=os.dup(connection.fileno())) as wire,
    ):
        wire.shutdown(socket.SHUT_RDWR)


def _let_go_of_parents_sockets() -> None:
    """A fork's copy would keep a killed parent's session, and what it listens for, piling up."""
    for connection in _opened:
        # Replaced and not closed, so that libpq can never write to a later owner of the number.
        with suppress(OSError, psycopg.Error), open(os.devnull, "rb") as nothing:  # noqa: PTH123
            os.dup2(nothing.fileno(), connection.fileno(), inheritable=False)
    _opened.clear()


os.register_at_fork(after_in_child=_let_go_of_parents_sockets)
