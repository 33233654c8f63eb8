"""What an adapter is given, and what it gives back."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any, ClassVar

from orchestrator.domain.generation import MediaKind
from orchestrator.providers.http import Http
from orchestrator.routing.entries import MemberEntry, ProviderEntry
from orchestrator.routing.snapshot import Member


@dataclass(frozen=True, slots=True)
class InputImage:
    data: bytes
    mime_type: str


@dataclass(frozen=True, slots=True)
class Call:
    kind: MediaKind
    member: Member
    prompt: str
    params: dict[str, Any]
    inputs: list[InputImage]
    # A black and white PNG the size of the first input. White is edited.
    mask: bytes | None

    @property
    def n(self) -> int:
        return int(self.params.get("n", 1))


@dataclass(slots=True)
class Answer:
    # Bytes, or a URL to fetch them from.
    images: list[bytes | str] = field(default_factory=list)
    texts: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    usage: dict[str, Any] | None = None
    request_id: str | None = None


class Adapter(ABC):
    """Translates a call into one provider's protocol. It never retries."""

    entry_type: ClassVar[type[ProviderEntry]]
    member_type: ClassVar[type[MemberEntry]]

    def __init__(self, entry: Any, secret: str | None, http: Http) -> None:
        self.entry = entry
        self.secret = secret
        self.http = http

    @abstractmethod
    async def generate(self, call: Call) -> Answer:
        """Submit the call once. Raises `Failure`."""
