"""The time by the database's clock, for a process whose own may be wrong."""

import time
from datetime import UTC, datetime

# Clocks drift, so what was learnt lasts only this long.
LASTS = 600.0

_offset = 0.0
_learnt_at = _learnt_at_monotonic = 0.0


def now() -> datetime:
    return datetime.fromtimestamp(timestamp(), UTC)


def timestamp() -> float:
    return time.time() + _offset


def offset() -> float:
    """How far the database's clock is ahead of this machine's."""
    return _offset


def learn(database_time: float, asked_at: float) -> None:
    """A time between the question and its answer shows no difference."""
    global _offset, _learnt_at, _learnt_at_monotonic
    _learnt_at, _learnt_at_monotonic = time.time(), time.monotonic()
    _offset = database_time - min(max(database_time, asked_at), _learnt_at)


def is_stale() -> bool:
    """Also where this machine's clock has been set since."""
    age = time.monotonic() - _learnt_at_monotonic
    return age > LASTS or abs(time.time() - _learnt_at - age) > 1
