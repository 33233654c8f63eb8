"""A worker's settings."""

import resource
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta

from orchestrator.domain.errors import ConfigError

DEFAULT_CONCURRENCY = 256
DEFAULT_LEASE = 15.0
DEFAULT_METRICS_HOST = "127.0.0.1"
OTHER_DESCRIPTORS = 200


@dataclass(frozen=True)
class Options:
    # None is DEFAULT_CONCURRENCY, with local models counted apart.
    concurrency: int | None
    lease: float
    grace: float | None
    routes: list[str] | None
    local: Sequence[str] = ()
    metrics_port: int | None = None
    metrics_host: str = DEFAULT_METRICS_HOST
    # It serves remote providers, which no other does, and nothing else.
    for_peers: bool = False

    def __post_init__(self) -> None:
        if self.concurrency is not None and not 1 <= self.concurrency <= 50_000:
            raise ConfigError("concurrency must be from 1 to 50,000")
        if not 1 <= self.lease <= 3600:
            raise ConfigError("the lease must be from 1 to 3,600 seconds")
        if self.grace is not None and not self.grace >= 0:
            raise ConfigError("the grace period cannot be negative")
        if self.metrics_port is not None and not 0 <= self.metrics_port <= 65_535:
            raise ConfigError("the metrics port must be from 0 to 65,535")
        if not self.metrics_host:  # An unset variable must not open the port to everyone.
            raise ConfigError("the metrics host is empty; 0.0.0.0 is every address")

    def allow_enough_sockets(self) -> None:
        """Running out of descriptors would look like an outage of every provider."""
        concurrency = self.concurrency or DEFAULT_CONCURRENCY
        needed = concurrency + OTHER_DESCRIPTORS
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        # Where that is allowed, also for downloads, idle connections and answers that wait on disk.
        ample = needed * 8
        if soft == resource.RLIM_INFINITY or soft >= ample:
            return
        allowed = ample if hard == resource.RLIM_INFINITY else min(ample, hard)
        if allowed < needed:
            raise ConfigError(
                f"a concurrency of {concurrency} needs {needed} open files, but the limit is "
                f"{hard}; lower it, or raise `ulimit -n`"
            )
        resource.setrlimit(resource.RLIMIT_NOFILE, (allowed, hard))

    @property
    def period(self) -> timedelta:
        return timedelta(seconds=self.lease)

    @property
    def lease_patience(self) -> float:
        """How long a claim or a renewal may go unanswered and be sent again while it counts."""
        return max(self.lease / 3, 2)
