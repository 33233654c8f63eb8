"""Moments and spans of time, as callers give them."""

import re
from datetime import UTC, datetime, timedelta

from orchestrator.domain.errors import InvalidRequest

Moment = datetime | timedelta
LONGEST = timedelta(days=36_500)

_TERM = re.compile(r"(\d{1,9}(?:\.\d+)?) ?([a-z]+) ?")
_SECONDS = {
    **dict.fromkeys(("s", "sec", "secs", "second", "seconds"), 1),
    **dict.fromkeys(("m", "min", "mins", "minute", "minutes"), 60),
    **dict.fromkeys(("h", "hr", "hrs", "hour", "hours"), 3600),
    **dict.fromkeys(("d", "day", "days"), 86_400),
    **dict.fromkeys(("w", "week", "weeks"), 604_800),
}


def read_span(text: str) -> timedelta | None:
    """Such as `90s`, `30 days` or `1h30m`. None for anything else, or for more than a century."""
    text = text.strip().lower()
    terms = _TERM.findall(text) if len(text) <= 100 else []
    if not terms or _TERM.sub("", text) or any(unit not in _SECONDS for _, unit in terms):
        return None
    seconds = sum(float(number) * _SECONDS[unit] for number, unit in terms)
    return timedelta(seconds=seconds) if seconds <= LONGEST.total_seconds() else None


def write_span(seconds: float) -> str:
    unit = next((unit for unit in "dhm" if seconds and seconds % _SECONDS[unit] == 0), "s")
    return f"{seconds / _SECONDS[unit]:.15g}{unit}"


def checked_moment(name: str, value: object) -> Moment:
    if isinstance(value, timedelta):
        return value
    if not isinstance(value, datetime):
        raise InvalidRequest(
            f"{name} must be a datetime or a timedelta, not {type(value).__name__}"
        )
    if value.utcoffset() is None:
        raise InvalidRequest(f"{name} has no time zone; give it one, such as UTC")
    try:
        return value.astimezone(UTC)
    except OverflowError:
        raise InvalidRequest(f"{name} is out of range") from None
