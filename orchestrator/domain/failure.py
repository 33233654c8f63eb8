"""How an attempt can go wrong."""

from typing import Literal

from orchestrator.domain.generation import Billed

Code = Literal[
    "unavailable",
    "timeout",
    "bad_output",
    "no_output",
    "rate_limited",
    "unauthorized",
    "quota",
    "model_not_found",
    "invalid_request",
    "content_policy",
    "worker_lost",
    "internal",
]

# What only a whole job can fail with.
JOB_CODES = ("failover_exhausted", "route_unavailable", "queue_timeout", "deadline_exceeded")

# Faults of one account rather than of the provider. They do not pass by themselves.
ACCOUNT_FAULTS = frozenset({"unauthorized", "quota", "model_not_found"})


class Failure(Exception):
    """An attempt that gave no result.

    `lost` means that the request was sent and its answer never arrived whole. `wait` is how
    many seconds the provider asked to be left alone. An `isolated` one is known to say nothing
    about other requests, and so does not move the breaker.
    """

    def __init__(
        self,
        code: Code,
        message: str,
        *,
        billed: Billed = "no",
        lost: bool = False,
        wait: float | None = None,
        isolated: bool = False,
    ) -> None:
        super().__init__(message)
        self.code = code
        self.message = message
        self.billed: Billed = "maybe" if lost and billed == "no" else billed
        self.lost = lost
        self.wait = wait
        self.isolated = isolated

    @property
    def never_started(self) -> bool:
        """Whether its worker gave the job back with nothing bought."""
        return self.code == "worker_lost" and self.billed == "no"

    def without_traceback(self) -> "Failure":
        """A copy to keep. A traceback would keep the call's images in memory with it."""
        return Failure(
            self.code,
            self.message,
            billed=self.billed,
            lost=self.lost,
            wait=self.wait,
            isolated=self.isolated,
        )
