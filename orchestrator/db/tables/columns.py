"""What the declarations of tables share."""

from typing import Any

from sqlalchemy import (
    Column,
    DateTime,
    Index,
    MetaData,
    Text,
    text,
)

SCHEMA = "orchestrator"
metadata = MetaData(schema=SCHEMA)

# Compared byte by byte: quick, and safe from changes to the operating system's locales.
Name = Text(collation="C")
Time = DateTime(timezone=True)


def required(name: str, kind: Any, default: str | None = None) -> Column[Any]:
    return Column(name, kind, nullable=False, server_default=text(default) if default else None)


def key(name: str, kind: Any) -> Column[Any]:
    return Column(name, kind, primary_key=True)


def partial_index(name: str, *columns: str, where: str, **options: Any) -> Index:
    """`where` also keeps other statements off it: for an empty table, every index looks as good."""
    return Index(name, *columns, postgresql_where=text(where), **options)
