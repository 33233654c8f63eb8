"""Checks what a caller says about limits and usage."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from datetime import date, datetime
from decimal import ROUND_DOWN, Decimal, InvalidOperation
from typing import Any

from orchestrator.client.backend import Backend
from orchestrator.db import accounts
from orchestrator.domain.accounts import DIMENSIONS, Dimension
from orchestrator.domain.errors import InvalidRequest, unknown_name
from orchestrator.domain.ids import UNSET
from orchestrator.domain.request import MAX_LIMIT, MONEY_PLACES


def limit_changes(given: Mapping[str, object]) -> dict[str, str | None]:
    return {
        name: None if value is None else _limit(name, value)
        for name, value in given.items()
        if value is not UNSET
    }


def _limit(name: str, value: object) -> str:
    is_money = name == "daily_budget"
    with suppress(InvalidOperation):
        number = Decimal(str(value))  # By its text, so that the float 0.1 is ten cents.
        if number == Decimal("Infinity"):
            return "Infinity"
        kept = number.quantize(Decimal(10) ** -MONEY_PLACES if is_money else 1, ROUND_DOWN)
        if 0 <= number <= MAX_LIMIT and (is_money or kept == number):
            return f"{kept:f}"
    kind = "an amount in USD, such as 2.50," if is_money else "a whole number"
    raise InvalidRequest(f"{name} must be {kind} from 0 to {MAX_LIMIT:,}, not {str(value)[:40]!r}")


def checked_provider(backend: Backend, name: str | None) -> str | None:
    """A misspelt name must not read as nothing spent. One that was removed has its usage still."""
    if name is not None and name not in (known := backend.run(accounts.provider_names())):
        raise InvalidRequest(unknown_name("provider", str(name), known))
    return name


def checked_dimensions(by: Iterable[Any]) -> list[Dimension]:
    names: list[Any] = [by] if isinstance(by, str) else list(by)
    for name in names:
        if name not in DIMENSIONS:
            raise InvalidRequest(unknown_name("grouping", str(name), DIMENSIONS))
    return names


def checked_day(name: str, day: object) -> date | None:
    # A datetime is a date too, but would promise a precision that the ledger does not have.
    if day is None or (isinstance(day, date) and not isinstance(day, datetime)):
        return day
    raise InvalidRequest(f"{name} must be a date, not {type(day).__name__}")
