"""What an adapter is given, and what it gives back."""

from dataclasses import dataclass, field
from itertools import islice
from typing import Any, Literal, NamedTuple

from orchestrator.domain.generation import CUT_OFF, MediaKind
from orchestrator.providers.feed import Feed
from orchestrator.routing.snapshot import Member


@dataclass(frozen=True, slots=True)
class InputImage:
    data: bytes
    mime_type: str
    width: int
    height: int

    @property
    def extension(self) -> str:
        return self.mime_type.removeprefix("image/")


class Turn(NamedTuple):
    role: Literal["user", "assistant"]
    # Empty where a user sent only images.
    text: str
    images: list[InputImage]


@dataclass(slots=True)
class Receipt:
    """Kept on the attempt however the call ends, since a failure may be billed too."""

    request_id: str | None = None
    usage: dict[str, Any] | None = None
    may_be_sent: bool = False
    # Told to the caller if the call succeeds.
    warnings: list[str] = field(default_factory=list)
    # For a whole attempt: how many outputs were asked of calls that gave none but may be billed,
    # and whether `usage` may lack the tokens of one of several calls.
    in_doubt: int = 0
    uncounted: bool = False


@dataclass(frozen=True, slots=True)
class Call:
    kind: MediaKind
    member: Member
    prompt: str
    # Only what the caller set. `n` is there only where it is more than 1.
    params: dict[str, Any]
    # Upright PNG, JPEG or WebP.
    inputs: list[InputImage]
    # A black and white PNG the size of the first input. White is edited.
    mask: bytes | None
    feed: Feed
    # Where its outputs begin among the job's, if that is split into several calls.
    first: int = 0
    # A UUID of its own, once the job has been split.
    id: str = ""
    receipt: Receipt = field(default_factory=Receipt)

    @property
    def n(self) -> int:
        return int(self.params.get("n", 1))

    def turns(self) -> list[Turn]:
        """The chat: its `history`, and then the prompt."""
        images = iter(self.inputs)
        earlier = [
            Turn(message["role"], message["content"], [*islice(images, message.get("inputs", 0))])
            for message in self.params.get("history", ())
        ]
        return [*earlier, Turn("user", self.prompt, list(images))]

    def params_but_history(self) -> dict[str, Any]:
        return {name: value for name, value in self.params.items() if name != "history"}

    def seed_within(self, least: int, most: int) -> int:
        """The seed, or one in the provider's range that always stands for it."""
        seed: int = self.params["seed"]
        sent = least + (seed - least) % (most - least + 1)
        if sent != seed:
            self.receipt.warnings.append(f"the seed {seed} is out of range, and was sent as {sent}")
        return sent

    def warn_of_ending(self, reason: object, *, at_limit: bool) -> None:
        """For a text that ended for another reason than being complete."""
        self.receipt.warnings.append(
            CUT_OFF if at_limit else f"the text may be incomplete: it ended with {reason!r}"
        )

    def report_text(self, text: str, index: int = 0) -> None:
        """Pass on the next piece of the output at `index`."""
        self.feed.add_text(self.first + index, text)

    def report_progress(self, fraction: object) -> None:
        """Pass on how far it is, from 0 to 1. Any other value is ignored."""
        if isinstance(fraction, int | float) and 0 <= fraction <= 1:
            self.feed.set_progress(self.first, fraction * self.n)


@dataclass(slots=True)
class Answer:
    # Bytes, a data URI, or a URL to fetch them from.
    images: list[bytes | str] = field(default_factory=list)
    texts: list[str] = field(default_factory=list)
    # Outputs that were made, and so are billed, but that did not come.
    withheld: int = 0
