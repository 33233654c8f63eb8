"""What a simulated provider receives, and what it can be scripted to answer."""

from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, Literal, Self


class Gate:
    """Holds replies back until it is opened, so that a test can act during a call."""

    def __init__(self) -> None:
        self.opened: Future[None] = Future()
        self.opened.set_running_or_notify_cancel()  # A caller that hangs up must not cancel it.

    def open(self) -> None:
        if not self.opened.done():
            self.opened.set_result(None)


@dataclass(frozen=True)
class Reply:
    """By default, a success in the form that the provider's protocol calls for.

    `images` and `text` choose its content, and `json`, `body` or a stream's `events` replace it
    whole. `links` serves the images by URL. `gate` and `delay` hold the result back: a polled
    provider accepts the job at once, or after `submit_gate`, and it runs until then. `result`
    changes how that job ends. A stream pauses half way for `stream_gate`, and `drip` spreads the
    first half of an answer over that many seconds. `hang_up` drops the connection before the answer
    or half way through it, or ends a stream `quietly` half way.
    """

    status: int = 200
    images: Sequence[bytes] | None = None
    text: str | None = None
    links: bool = False
    json: Any = None
    body: bytes | None = None
    events: Sequence[Any] | None = None
    result: Any = None
    headers: Mapping[str, str] = field(default_factory=dict)
    delay: float = 0
    drip: float = 0
    gate: Gate | None = None
    submit_gate: Gate | None = None
    stream_gate: Gate | None = None
    hang_up: Literal["before", "midway", "quietly"] | None = None

    @classmethod
    def error(
        cls, status: int, code: str | None = None, message: str = "simulated failure", **more: Any
    ) -> Self:
        """An error in OpenAI's form, such as `Reply.error(429, "insufficient_quota")`."""
        error = {"message": message, "type": "error", "param": None, "code": code}
        return cls(status=status, json={"error": error}, **more)

    @property
    def is_spelled_out(self) -> bool:
        return any(content is not None for content in (self.json, self.body, self.events))


@dataclass(frozen=True)
class NamedEvent:
    """An event of a stream that has a name. Any other is given as its data alone."""

    name: str
    data: Any


@dataclass
class Asked:
    """What a call means, whatever its protocol."""

    prompt: str = ""
    n: int = 1
    # Pixels; or only their ratio, where `exact_size` is False.
    size: tuple[int, int] | None = None
    exact_size: bool = True
    seed: int | None = None
    negative_prompt: str | None = None
    system: str | None = None
    # Each earlier message's `role` and `content`.
    history: list[dict[str, str]] = field(default_factory=list)
    max_tokens: int | None = None
    temperature: float | None = None
    inputs: list[bytes] = field(default_factory=list)
    # A PNG that is white where the provider would edit.
    mask: bytes | None = None


@dataclass
class ReceivedCall:
    method: str
    path: str
    query: dict[str, str]
    headers: Mapping[str, str]
    # The JSON body, or the text parts of a form.
    fields: dict[str, Any]
    # The part's name, its content type and its bytes.
    files: list[tuple[str, str, bytes]]
    received_at: float  # By time.monotonic().
    asked: Asked = field(default_factory=Asked)
    # Whether the caller hung up before it was answered.
    abandoned: bool = False
    ended_at: float | None = None

    @property
    def prompt(self) -> str:
        return self.asked.prompt
