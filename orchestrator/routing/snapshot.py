"""A route as a job keeps it: immutable, stored once and referred to by id."""

from typing import Any

from orchestrator.domain.generation import MediaKind, Money, Record
from orchestrator.routing.entries import TokenPrice


class Member(Record):
    provider: str
    model: str
    tier: int
    weight: float
    cost: Money | None
    cost_per_million_tokens: TokenPrice | None
    max_tokens: int | None
    # What its `extra_body` sets for each call, whatever the job asks.
    fixed_outputs: int | None
    fixed_tokens: int | None
    # The provider's own parameters with which a job may set the same.
    count_params: list[str]
    token_params: list[str]
    extra_body: dict[str, Any]
    features: list[str]
    requires: list[str]
    lacks_with_inputs: list[str]
    min_inputs: int
    max_inputs: int
    outputs_per_call: int | None
    # Settings that only the provider's kind understands.
    options: dict[str, Any]

    @property
    def name(self) -> str:
        return f"{self.provider}/{self.model}"

    def params_for(self, asked: dict[str, Any]) -> dict[str, Any]:
        if self.max_tokens and "max_tokens" in self.features:
            return {"max_tokens": self.max_tokens} | asked
        return asked


class Snapshot(Record):
    route: str
    kind: MediaKind
    members: list[Member]
    max_failover: int
    max_n: int
    overflow_after: float | None
    deadline: float
    queue_timeout: float | None
    max_queued: int | None
    retention: float | None
    allow_params: list[str]
    template: str

    def render(self, prompt: str) -> str:
        # Not str.format: braces in a template or a prompt are only text.
        return self.template.replace("{prompt}", prompt)
