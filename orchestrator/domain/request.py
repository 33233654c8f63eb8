"""What a caller may ask for."""

from collections.abc import Mapping, Sequence
from datetime import datetime, timedelta
from os import PathLike
from typing import IO, Any, Literal, NotRequired, TypedDict

Priority = Literal["high", "normal", "low"]
ImageSource = bytes | str | PathLike[str] | IO[bytes]

DEFAULT_OWNER = "default"
PORTABLE_PARAMS = (
    *("size", "n", "seed", "negative_prompt"),
    *("system", "history", "max_tokens", "temperature"),
)
# What a member can or cannot honour.
FEATURES = frozenset({*PORTABLE_PARAMS, "inputs", "mask"})

MAX_OWNER_LENGTH = 256
# The database enforces these three. They are here to spare it what is far too large.
MAX_PROMPT_LENGTH = 1_000_000
MAX_JSON_BYTES = {"params": 1_000_000, "metadata": 65_536}
MAX_JSON_DEPTH = 32
MAX_INPUTS = 16
MAX_IMAGE_BYTES = 50_000_000
MAX_TEXT_BYTES = 16_000_000
MAX_IMAGE_PIXELS = 80_000_000
MAX_BATCH_JOBS = 500_000
MAX_BATCH_BYTES = 200_000_000
MAX_LIMIT = 1_000_000_000
MONEY_PLACES = 12


class Message(TypedDict):
    """A message of a chat, before the job's prompt."""

    role: Literal["user", "assistant"]
    content: str
    # How many of the job's inputs came with it. They go in order, and the prompt has the rest.
    inputs: NotRequired[int]


class JobOptions(TypedDict, total=False):
    route: str | None
    owner: str
    key: str | None
    priority: Priority
    start_at: datetime | timedelta | None
    inputs: Sequence[ImageSource]
    mask: ImageSource | None
    size: str | None
    n: int | None
    seed: int | None
    negative_prompt: str | None
    system: str | None
    history: Sequence[Message] | None
    max_tokens: int | None
    temperature: float | None
    params: Mapping[str, Any] | None
    metadata: Mapping[str, Any] | None


class JobRequest(JobOptions):
    prompt: str
