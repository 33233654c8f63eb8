"""What a routes file says about a provider that peers serve."""

from typing import Annotated, Any, Self

from pydantic import Field, model_validator

from orchestrator.domain.generation import MediaKind
from orchestrator.domain.request import FEATURES
from orchestrator.routing.abilities import Abilities
from orchestrator.routing.entries import MemberEntry, ProviderEntry, Seconds

MAX_SLOTS = 1024


class RemoteEntry(ProviderEntry):
    # If set, only peers that say that they run it are let in.
    model: str | None = Field(default=None, min_length=1, max_length=300)
    # The most jobs that one peer is given, whatever it declares.
    max_slots: int = Field(default=64, ge=1, le=MAX_SLOTS)
    # How long a connection may be silent, and then how long its peer has to come back.
    grace: Annotated[Seconds, Field(ge=1, le=600)] = 15

    @model_validator(mode="after")
    def _has_no_address(self) -> Self:
        self.refuse_keys_and_hosts(
            "a remote provider", "its peers get keys from `orchestrator keys create --worker NAME`"
        )
        return self

    def member_defaults(self) -> dict[str, Any]:
        return {"model": self.model or "model"}

    def abilities(self, kind: MediaKind, member: MemberEntry) -> Abilities:
        if member.outputs_per_call:
            raise ValueError("outputs_per_call: a peer splits a count by itself")
        return Abilities(FEATURES - {"history"})
