"""Opens connections, and translates psycopg's errors."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import psycopg
from psycopg.conninfo import conninfo_to_dict, make_conninfo

from orchestrator.domain.errors import ConfigError, DatabaseError

# No prepared statements, for poolers in transaction mode. The functions cache their own plans.
_OPTIONS: dict[str, Any] = {"autocommit": True, "prepare_threshold": None}
_ONLY_WHEN_ASKED = 2**62
_DEFAULTS = {
    "fallback_application_name": "orchestrator",
    "client_encoding": "UTF8",
    "keepalives_idle": "15",
    "keepalives_interval": "5",
    "keepalives_count": "3",
}
# Claims and cancels rely on READ COMMITTED, whatever the database's own default.
SET_UP = """
    SELECT pg_backend_pid(),
           CASE WHEN current_setting('default_transaction_isolation') <> 'read committed'
                THEN set_config('default_transaction_isolation', 'read committed', false) END
"""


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


def allow_preparing(connection: psycopg.BaseConnection[Any], set_up: Any) -> None:
    """Unless a pooler is in between, which shows in a process id of its own making."""
    if set_up[0] == connection.info.backend_pid:
        connection.prepare_threshold = _ONLY_WHEN_ASKED


def connect(conninfo: str) -> psycopg.Connection[Any]:
    with translated_errors():
        connection = psycopg.connect(conninfo, **_OPTIONS)
        allow_preparing(connection, connection.execute(SET_UP).fetchone())
        return connection


async def connect_async(conninfo: str) -> psycopg.AsyncConnection[Any]:
    """The caller runs `SET_UP`, under a time limit of its own."""
    with translated_errors():
        return await psycopg.AsyncConnection.connect(conninfo, **_OPTIONS)
