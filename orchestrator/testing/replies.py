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
    """By default, a success in the form that the endpoint calls for.

    `images` and `text` choose its content, and `json` or `body` replace it whole. `links` serves
    the images by URL. `hang_up` drops the connection before the answer, or part way through it.
    """

    status: int = 200
    images: Sequence[bytes] | None = None
    text: str | None = None
    links: bool = False
    json: Any = None
    body: bytes | None = None
    headers: Mapping[str, str] = field(default_factory=dict)
    delay: float = 0
    gate: Gate | None = None
    hang_up: Literal["before", "midway"] | None = None

    @classmethod
    def error(
        cls, status: int, code: str | None = None, message: str = "simulated failure", **more: Any
    ) -> Self:
        """An error in OpenAI's form, such as `Reply.error(429, "insufficient_quota")`."""
        error = {"message": message, "type": "error", "param": None, "code": code}
        return cls(status=status, json={"error": error}, **more)


@dataclass
class ReceivedCall:
    path: str
    query: dict[str, str]
    headers: Mapping[str, str]
    # The JSON body, or the text parts of a form.
    fields: dict[str, Any]
    # The part's name, its content type and its bytes.
    files: list[tuple[str, str, bytes]]
    received_at: float  # By time.monotonic().
    # Whether the caller hung up before it was answered.
    abandoned: bool = False

    @property
    def prompt(self) -> str:
        if "messages" not in self.fields:
            return str(self.fields.get("prompt", ""))
        content = self.fields["messages"][-1]["content"]
        return str(content if isinstance(content, str) else content[0]["text"])
