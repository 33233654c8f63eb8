"""Checks what a caller says about limits and usage."""

from collections.abc import Iterable, Mapping
from datetime import date, datetime
from decimal import Decimal, InvalidOperation
from typing import Any, get_args

from orchestrator.domain.accounts import Dimension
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
    places = MONEY_PLACES if name == "daily_budget" else 0
    try:
        number = Decimal(str(value))  # By its text, so that the float 0.1 is ten cents.
        if number == Decimal("Infinity"):
            return "Infinity"
        if 0 <= number <= MAX_LIMIT and number == round(number, places):
            return f"{number if places else round(number, 0):f}"
    except InvalidOperation:
        pass
    kind = f"an amount with up to {places} decimals" if places else "a whole number"
    raise InvalidRequest(f"{name} must be {kind} from 0 to {MAX_LIMIT:,}, not {str(value)[:40]!r}")


def checked_dimensions(by: Iterable[Any]) -> list[Dimension]:
    names: list[Any] = [by] if isinstance(by, str) else list(by)
    for name in names:
        if name not in get_args(Dimension):
            raise InvalidRequest(unknown_name("grouping", str(name), get_args(Dimension)))
    return names


def checked_day(name: str, day: object) -> date | None:
    # A datetime is a date too, but would promise a precision that the ledger does not have.
    if day is None or (isinstance(day, date) and not isinstance(day, datetime)):
        return day
    raise InvalidRequest(f"{name} must be a date, not {type(day).__name__}")
