"""The messages between a server and a peer. docs/peer-protocol.md explains them."""

from enum import IntEnum
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, TypeAdapter

from orchestrator.domain.generation import MediaKind
from orchestrator.domain.request import MAX_IMAGE_BYTES
from orchestrator.providers.remote.entry import MAX_SLOTS

VERSION = 1
PATH = "/v1/peers"
# For one frame from a peer.
MAX_FRAME_BYTES = 1_000_000
MAX_OUTPUTS = 16
MAX_WARNINGS = 16

TaskId = Annotated[str, Field(max_length=64)]
Label = Annotated[str, Field(min_length=1, max_length=300, pattern=r"^[^\p{C}]*$")]
Words = Annotated[str, Field(max_length=2000)]
Count = Annotated[int, Field(ge=0, le=10**12)]
FailureCode = Literal["invalid_request", "content_policy", "no_output", "unavailable", "declined"]


class Close(IntEnum):
    """A peer connects again after any but those in `FINAL`."""

    TRY_LATER = 1013
    GOODBYE = 4000
    UNSUITABLE = 4400
    UNAUTHORIZED = 4401
    UNWANTED = 4404
    SILENT = 4408
    REPLACED = 4409
    MALFORMED = 4422


FINAL = (Close.UNSUITABLE, Close.UNAUTHORIZED)


class Closed(Exception):
    """The connection has ended, or is to be ended, for this reason."""

    def __init__(self, code: int, reason: str) -> None:
        super().__init__(reason)
        self.code = code


class Message(BaseModel):
    """Unknown fields are ignored, so that either side can gain some within a version."""

    model_config = ConfigDict(frozen=True, strict=True, allow_inf_nan=False, defer_build=True)


class Ping(Message):
    type: Literal["ping"] = "ping"


class Hello(Message):
    type: Literal["hello"] = "hello"
    version: int
    # Random, and the same for as long as the peer holds its jobs.
    session: str = Field(pattern=r"^[0-9a-zA-Z_-]{16,64}$")
    # Rises with each of the session's connections.
    connection: Count | None = None
    name: Label
    model: Label
    device: Label | None = None
    slots: int = Field(ge=0, le=MAX_SLOTS)
    problem: Words | None = None
    holding: list[TaskId] | None = Field(default=None, max_length=MAX_SLOTS)


class Slots(Message):
    type: Literal["slots"] = "slots"
    slots: int = Field(ge=0, le=MAX_SLOTS)
    device: Label | None = None
    problem: Words | None = None


class Progress(Message):
    type: Literal["progress"] = "progress"
    id: TaskId
    progress: float = Field(ge=0, le=1)


class Text(Message):
    type: Literal["text"] = "text"
    id: TaskId
    index: int | None = Field(default=None, ge=0, lt=MAX_OUTPUTS)
    text: str = Field(min_length=1)


class Result(Message):
    type: Literal["result"] = "result"
    id: TaskId
    sizes: list[Annotated[int, Field(ge=0, le=MAX_IMAGE_BYTES)]] = Field(
        min_length=1, max_length=MAX_OUTPUTS
    )
    warnings: list[Words] | None = Field(default=None, max_length=MAX_WARNINGS)
    input_tokens: Count | None = None
    output_tokens: Count | None = None


class Failed(Message):
    type: Literal["failed"] = "failed"
    id: TaskId
    code: FailureCode
    message: Words


class Welcome(Message):
    type: Literal["welcome"] = "welcome"
    provider: str
    silence: float


class Picture(Message):
    mime_type: str
    width: int
    height: int
    size: int


class Job(Message):
    type: Literal["job"] = "job"
    id: TaskId
    kind: MediaKind
    model: str
    prompt: str
    params: dict[str, Any]
    inputs: list[Picture]
    mask_size: int | None


class Release(Message):
    type: Literal["release"] = "release"
    id: TaskId


FromPeer = Hello | Ping | Slots | Progress | Text | Result | Failed
FromServer = Welcome | Ping | Job | Release
_LAZY = ConfigDict(defer_build=True)
FROM_PEER: TypeAdapter[FromPeer] = TypeAdapter(
    Annotated[FromPeer, Field(discriminator="type")], config=_LAZY
)
FROM_SERVER: TypeAdapter[FromServer] = TypeAdapter(
    Annotated[FromServer, Field(discriminator="type")], config=_LAZY
)
