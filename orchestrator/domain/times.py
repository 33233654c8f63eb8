"""Moments as callers give them."""

from datetime import UTC, datetime, timedelta

from orchestrator.domain.errors import InvalidRequest

Moment = datetime | timedelta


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
