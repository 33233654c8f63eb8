"""What the author of a local model implements, and is given."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from PIL.Image import Image

from orchestrator.domain.request import Message
from orchestrator.providers import sizes

Output = str | bytes | Image
Result = Output | Sequence[Output] | Exception
Report = Literal["progress", "text", "warning", "usage"]


def _unheard(what: Report, value: Any) -> None:
    pass


@dataclass(eq=False)
class ModelRequest:
    """One output that is asked for. A job with `n=4` is four requests, each with its own seed."""

    prompt: str
    # What the caller set, overridden by the member's `extra_body`.
    params: dict[str, Any] = field(default_factory=dict)
    # Upright, in RGB or, where they have transparency, RGBA.
    inputs: list[Image] = field(default_factory=list)
    # In mode L, and the size of the first input. White is edited.
    mask: Image | None = None
    # The caller's, or else a random one.
    seed: int = 0
    # The member's `model`, for a class that serves several.
    model: str = ""
    # Becomes true during `generate` if nobody wants the result any more.
    cancelled: bool = False
    _report: Callable[[Report, Any], None] = field(default=_unheard, repr=False)

    @property
    def n(self) -> int:
        """Always 1, since a job's count has become that many requests."""
        return 1

    @property
    def size(self) -> tuple[int, int] | None:
        """Width and height."""
        return sizes.edges(self.params["size"]) if "size" in self.params else None

    @property
    def negative_prompt(self) -> str | None:
        return self.params.get("negative_prompt")

    @property
    def system(self) -> str | None:
        return self.params.get("system")

    @property
    def history(self) -> list[Message]:
        """The chat's messages before the prompt."""
        return list(self.params.get("history", ()))

    @property
    def max_tokens(self) -> int | None:
        return self.params.get("max_tokens")

    @property
    def temperature(self) -> float | None:
        return self.params.get("temperature")

    def report_progress(self, fraction: float) -> None:
        """From 0 to 1. Like any report, it also shows that the model does not hang."""
        self._report("progress", float(fraction))

    def report_text(self, piece: str) -> None:
        """The next piece of the text. `generate` still returns all of it."""
        self._report("text", str(piece))

    def report_usage(self, **counts: int) -> None:
        """Figures to keep on the attempt, such as `input_tokens`."""
        self._report("usage", {name: int(count) for name, count in counts.items()})

    def warn(self, message: str) -> None:
        """Tell the caller of a substitution, in the job's `warnings`."""
        self._report("warning", str(message))


class LocalModel(ABC):
    """It is made with no arguments, and only ever in its own process."""

    # The parameters that may differ within a batch. Its requests agree on all others.
    per_request: Collection[str] = ("seed", "negative_prompt", "system", "history")

    def load(self, device: str, **options: Any) -> None:  # noqa: B027
        """Called once. `device` is "cuda", "mps" or "cpu", and the process sees at most one GPU."""

    @abstractmethod
    def generate(self, batch: list[ModelRequest]) -> Sequence[Result]:
        """One result for each request, in order. An exception among them refuses that request."""
