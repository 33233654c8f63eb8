"""A worker's hold on a job, and what it writes when it lets go."""

from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any, Literal

from orchestrator.domain.generation import Billed, Error, ImageInfo, Outcome, Output, Record


class Lease(Record):
    """The right to make one attempt at a job, and to record how it went."""

    id: str
    token: str
    lane: str
    member: int
    provider: str
    probe: bool
    attempt: int
    spent: int


class Work(Record):
    """The request behind a lease."""

    owner: str
    prompt: str
    params: dict[str, Any]
    inputs: list[ImageInfo]
    mask: ImageInfo | None


@dataclass(slots=True)
class Settlement:
    """The end of a lease: the attempt's result, then either a final status or a new lane."""

    id: str
    token: str
    outcome: Outcome
    billed: Billed
    cost: Decimal | None = None
    latency_ms: int | None = None
    attempt_error: Error | None = None
    counted: bool = True
    wait: float | None = None
    usage: dict[str, Any] | None = None
    request_id: str | None = None

    status: Literal["succeeded", "failed"] | None = None
    error: Error | None = None
    outputs: list[Output] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    lane: str | None = None
    delay: float = 0
    to_back: bool = False
