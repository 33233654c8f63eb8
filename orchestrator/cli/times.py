"""Times as people write them, in a flag or in a cell."""

import re
from datetime import UTC, date, datetime, timedelta, tzinfo
from datetime import timezone as fixed_offset

from orchestrator.domain.errors import InvalidRequest

_SPAN = re.compile(r"(?:in |\+)?(\d{1,6}(?:\.\d+)?) ?([a-z]+)(?: ago)?")
_UNITS = {
    **dict.fromkeys(("s", "sec", "second", "seconds"), "seconds"),
    **dict.fromkeys(("m", "min", "minute", "minutes"), "minutes"),
    **dict.fromkeys(("h", "hour", "hours"), "hours"),
    **dict.fromkeys(("d", "day", "days"), "days"),
}
_ISO = re.compile(r"\d{4}-\d\d-\d\d([T ]\d\d:\d\d(:\d\d(\.\d+)?)?(Z|[+-]\d\d:\d\d)?)?")
_ADVICE = 'write it as "2030-12-31 09:00", with +01:00 or another offset if it is not local time'


def read_moment(name: str, text: str, *, past: bool = False) -> datetime | timedelta:
    """A date with a time, local unless it has an offset; or a span such as `10m`."""
    text = text.strip()
    if (span := _read_span(text, past)) is not None:
        return span
    try:
        return _read_date(name, text).astimezone(UTC)
    except (ValueError, OverflowError):
        raise InvalidRequest(f"{name} {text[:60]!r} is out of range") from None


def read_day(name: str, text: str) -> date:
    """A day in UTC, or a span such as `7d` before today."""
    text = text.strip()
    span = timedelta(0) if text.lower() == "today" else _read_span(text, past=True)
    if span is None:
        moment = _read_date(name, text)
        return (moment.astimezone(UTC) if moment.tzinfo else moment).date()
    return (datetime.now(UTC) - min(span, timedelta(days=36_500))).date()


def _read_span(text: str, past: bool) -> timedelta | None:
    span = _SPAN.fullmatch(text := text.lower())
    points_the_other_way = text.startswith(("in ", "+")) if past else text.endswith(" ago")
    if not span or span[2] not in _UNITS or points_the_other_way:
        return None
    return timedelta(**{_UNITS[span[2]]: float(span[1])})


def _read_date(name: str, text: str) -> datetime:
    try:
        readings = {datetime.fromisoformat(text)} if _ISO.fullmatch(text) else _readings(text)
    except (ValueError, OverflowError) as error:
        cause = str(error) if isinstance(error, _Unclear) else "is not a date and time"
        raise InvalidRequest(f"{name} {text[:60]!r} {cause}; {_ADVICE}") from None
    if len(readings) > 1:
        raise InvalidRequest(f"{name} {text!r} may have its day or its month first; {_ADVICE}")
    return readings.pop()


class _Unclear(ValueError):
    pass


def _readings(text: str) -> set[datetime]:
    from dateutil.parser import parse

    if len(text) > 60 or not re.search(r"(?<![\d.])\d{4}(?!\d)|\.\d{4}\b", text):
        raise _Unclear("has no year of four digits")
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
