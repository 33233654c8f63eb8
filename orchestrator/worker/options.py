"""A worker's settings."""

from dataclasses import dataclass
from datetime import timedelta

from orchestrator.domain.errors import ConfigError

DEFAULT_CONCURRENCY = 256
DEFAULT_LEASE = 15.0


@dataclass(frozen=True)
class Options:
    concurrency: int
    lease: float
    grace: float | None
    routes: list[str] | None

    def __post_init__(self) -> None:
        if not 1 <= self.concurrency <= 50_000:
            raise ConfigError("concurrency must be from 1 to 50,000")
        if not 1 <= self.lease <= 3600:
            raise ConfigError("the lease must be from 1 to 3,600 seconds")
        if self.grace is not None and not self.grace >= 0:
            raise ConfigError("the grace period cannot be negative")

    @property
    def period(self) -> timedelta:
        return timedelta(seconds=self.lease)
