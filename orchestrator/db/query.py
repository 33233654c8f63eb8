"""A statement as a value, so that it is written once and any kind of connection can run it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from pydantic_core import from_json, to_json

T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class Query(Generic[T]):
    """One statement, which is also one transaction. `read` gets each row's only column."""

    sql: str
    read: Callable[[list[Any]], T]
    params: Mapping[str, Any] = field(default_factory=dict)
    # For frequent calls of a function. A kept plan for a table could go stale as the table grows.
    prepare: bool = False
    # False for what PostgreSQL refuses inside a transaction block.
    in_transaction: bool = True


def dump(value: object) -> str:
    return to_json(value).decode()


def all_of(conditions: Mapping[str, object]) -> str:
    """The conditions that are in use. Leaving the others out lets the planner pick an index."""
    return " AND ".join(condition for condition, used in conditions.items() if used) or "true"


def nothing(values: list[Any]) -> None:
    return None


def first(values: list[Any]) -> Any:
    return values[0] if values else None


def first_json(values: list[Any]) -> Any:
    return from_json(values[0]) if values else None


def each_json(values: list[Any]) -> list[Any]:
    return [from_json(value) for value in values]
