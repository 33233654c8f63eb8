"""A job as callers see it."""

from datetime import datetime
from decimal import Decimal
from typing import Annotated, Any, Literal

from pydantic import (
    BaseModel,
    ConfigDict,
    PlainSerializer,
    SerializerFunctionWrapHandler,
    model_serializer,
)

from orchestrator.domain.request import Priority

Status = Literal["queued", "running", "succeeded", "failed", "cancelled"]
Outcome = Literal["running", "succeeded", "failed", "cancelled", "unknown"]
Billed = Literal["yes", "no", "maybe"]
CostStatus = Literal["known", "estimated", "possibly_billed", "unpriced"]
MediaKind = Literal["image", "text"]

CUT_OFF = "the text was cut off at the token limit"


def plain_amount(amount: Decimal) -> str:
    """With its cents and no further zeros, and never with an exponent."""
    if not amount:
        return "0.00"
    whole, _, decimals = f"{amount:f}".partition(".")
    return f"{whole}.{decimals.rstrip('0'):0<2}"


# USD. It is text in JSON, where a number would be read as a float.
Money = Annotated[Decimal, PlainSerializer(plain_amount, return_type=str, when_used="json")]


class Record(BaseModel):
    """Immutable data. Validators are built on first use, which keeps imports quick."""

    model_config = ConfigDict(frozen=True, defer_build=True)


class Error(Record):
    code: str
    message: str

    def __str__(self) -> str:
        return f"{self.code}: {self.message}"


class ImageInfo(Record):
    """What an image's own bytes say. Width and height are as it is shown, after rotation."""

    mime_type: str
    width: int
    height: int
    size_bytes: int
    sha256: str


class Output(Record):
    """An image in the store (keys are relative to the storage URL), or a text."""

    kind: MediaKind
    text: str | None = None
    key: str | None = None
    thumbnail_key: str | None = None
    mime_type: str | None = None
    width: int | None = None
    height: int | None = None
    size_bytes: int | None = None
    sha256: str | None = None

    @model_serializer(mode="wrap")
    def _fields_of_its_kind(self, serialize: SerializerFunctionWrapHandler) -> dict[str, Any]:
        return {name: value for name, value in serialize(self).items() if value is not None}


class Attempt(Record):
    """One call to a provider. Refusals that spend no attempt share a record: see `repeats`."""

    number: int
    provider: str
    model: str
    reason: str
    worker: str
    outcome: Outcome
    error: Error | None
    counted: bool
    repeats: int
    billed: Billed
    cost: Money | None
    cost_status: CostStatus
    input_tokens: int | None
    output_tokens: int | None
    usage: dict[str, Any] | None
    request_id: str | None
    started_at: datetime
    latency_ms: int | None


class Generation(Record):
    id: str
    status: Status
    route: str
    owner: str
    key: str | None = None
    priority: Priority = "normal"
    prompt: str
    params: dict[str, Any]
    inputs: list[ImageInfo]
    mask: ImageInfo | None = None
    metadata: dict[str, Any]
    warnings: list[str]
    error: Error | None = None
    created_at: datetime
    start_at: datetime | None = None
    finished_at: datetime | None = None
    attempts: list[Attempt]
    outputs: list[Output]

    @property
    def finished(self) -> bool:
        return self.finished_at is not None
