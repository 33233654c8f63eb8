"""A worker's hold on a job, and what it writes when it lets go."""

from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any, Literal

from pydantic import Field

from orchestrator.domain.generation import (
    Billed,
    CostStatus,
    Error,
    ImageInfo,
    Outcome,
    Output,
    Record,
)


class RemoteJob(Record):
    """A job that runs at a provider. `data` is whatever else its adapter needs to poll it."""

    id: str = Field(min_length=1, max_length=300)
    data: dict[str, str] = Field(default={})


class Polled(Record):
    """An attempt that has remote jobs. `age` is in seconds, by the database's clock."""

    age: float
    crashes: int


class Lease(Record):
    """The right to make one attempt at a job, and to record how it went."""

    id: str
    token: str
    lane: str
    member: int
    provider: str
    key_id: str
    probe: bool
    attempt: int
    spent: int
    # The most that it may cost, if its member has a price that bounds it.
    reserved: Decimal | None = None
    polled: Polled | None = None


class Work(Record):
    """The request behind a lease."""

    owner: str
    prompt: str
    params: dict[str, Any]
    inputs: list[ImageInfo]
    mask: ImageInfo | None
    # What earlier holders of this lease submitted, by part.
    remote_jobs: dict[int, RemoteJob] | None
    watched: bool
    traceparent: str | None = None


class Litter(Record):
    """A folder that no job needs. `part` is `inputs`, `outputs`, or the token of one lease."""

    job: str
    owner: str
    part: str


@dataclass(frozen=True, slots=True)
class Submission:
    """A remote job that has just been bought under a lease."""

    id: str
    token: str
    attempt: int
    provider: str
    key_id: str
    part: int
    remote_job: RemoteJob


@dataclass(frozen=True, slots=True)
class HandedBack:
    """A polled job that its holder leaves to others."""

    lease: Lease
    useless_key: str | None = None


@dataclass(slots=True)
class Settlement:
    """The end of a lease: the attempt's result, then either a final status or a new lane."""

    id: str
    token: str
    outcome: Outcome
    billed: Billed
    cost: Decimal | None = None
    cost_status: CostStatus = "unpriced"
    outputs_made: int = 0
    input_tokens: int | None = None
    output_tokens: int | None = None
    latency_ms: int | None = None
    attempt_error: Error | None = None
    counted: bool = True
    wait: float | None = None
    isolated: bool = False
    usage: dict[str, Any] | None = None
    request_id: str | None = None
    # Unless this is known, the attempt's remote jobs are left to be cancelled.
    remote_ended: bool = False

    status: Literal["succeeded", "failed"] | None = None
    error: Error | None = None
    outputs: list[Output] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    lane: str | None = None
    delay: float = 0
    to_back: bool = False
