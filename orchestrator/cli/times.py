"""Times as people write them, in a flag or in a cell."""

import re
from datetime import UTC, date, datetime, time, timedelta, tzinfo
from datetime import timezone as fixed_offset
from functools import lru_cache

from orchestrator.domain.errors import InvalidRequest
from orchestrator.domain.times import read_span

_DAYS_AHEAD = {"yesterday": -1, "today": 0, "tomorrow": 1}
_ISO = re.compile(r"\d{4}-\d\d-\d\d([T ]\d\d:\d\d(:\d\d(\.\d+)?)?(Z|[+-]\d\d:\d\d)?)?")
_ADVICE = "write YYYY-MM-DD, perhaps with HH:MM and an offset, or a span such as 10m or 7d"


def read_moment(name: str, text: str, *, past: bool = False) -> datetime | timedelta:
    """A date with a time, local unless it has an offset; or a span such as `10m`."""
    if (span := _read_span(text, past)) is not None:
        return span
    try:
        return _read_date(name, text, date.today()).astimezone(UTC)
    except (ValueError, OverflowError):
        raise InvalidRequest(f"{name} {text[:60]!r} is out of range") from None


def read_day(name: str, text: str) -> date:
    """A day in UTC. A span of `7d` gives the first of seven days that end with today."""
    now = datetime.now(UTC)
    if (span := _read_span(text, past=True)) is not None:
        return (now - (span - timedelta(days=1) if span.days else span)).date()
    moment = _read_date(name, text, now.date())
    if abs(moment.year - now.year) > 1000:
        raise InvalidRequest(f"{name} {text[:60]!r} is out of range")
    return (moment.astimezone(UTC) if moment.tzinfo else moment).date()


def _read_span(text: str, past: bool) -> timedelta | None:
    text = text.strip().lower()
    bare = text.removesuffix(" ago") if past else text.removeprefix("in ").removeprefix("+")
    return timedelta(0) if text == "now" else read_span(bare)


def _read_date(name: str, text: str, today: date) -> datetime:
    text = text.strip()
    if text.lower() in _DAYS_AHEAD:
        return datetime.combine(today + timedelta(days=_DAYS_AHEAD[text.lower()]), time())
    try:
        readings = {datetime.fromisoformat(text)} if _ISO.fullmatch(text) else _readings(text)
    except (ValueError, ArithmeticError) as error:
        cause = str(error) if isinstance(error, _Unclear) else "is not a date and time"
        raise InvalidRequest(f"{name} {text[:60]!r} {cause}; {_ADVICE}") from None
    if len(readings) > 1:
        raise InvalidRequest(f"{name} {text!r} may have its day or its month first; {_ADVICE}")
    return min(readings)


class _Unclear(ValueError):
    pass


@lru_cache(maxsize=1024)  # A file's rows often share one.
def _readings(text: str) -> set[datetime]:
    from dateutil.parser import parse

    if len(text) > 60 or not re.search(r"(?<![\d.])\d{4}(?!\d)|\.\d{4}\b", text):
        raise _Unclear("is no span, and has no year of four digits")
    # dateutil would read UTC+1 as POSIX does, which is an hour behind.
    text = re.sub(r"(?i)\b(UTC|GMT) ?(?=[+-]\d)", "", text)
    # Where the year comes first the month follows, and where there are dots the day leads.
    orders = [False] if re.match(r"\d{4}", text) else [True, False]
    orders = [True] if re.match(r"\d\d?\.\d\d?\.", text) else orders
    readings = set()
    for day_first in orders:
        # It fills in from the default whatever is missing.
        one, other = (
            parse(text, default=default, dayfirst=day_first, tzinfos=_zone)
            for default in (datetime(2000, 1, 1), datetime(2004, 3, 3))
        )
        if one != other:
            raise _Unclear("lacks a part of its date")
        readings.add(one)
    return readings


def _zone(name: str | None, offset: int | None) -> tzinfo | None:
    if offset is not None:
        return fixed_offset(timedelta(seconds=offset))
    if name is not None:
        raise _Unclear(f"has the zone {name}, and such names are not unique")
    return None
