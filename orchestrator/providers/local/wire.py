"""What a worker and a model's process say to each other. Only these types cross, never a model's.

A batch is sent ahead of its turn, and with it goes a ticket: its number, on a socket that both
sides can read. The process runs the batch whose ticket it gets. If the worker gets the ticket
first, the batch will never start, even where the process is too busy to be asked.
"""

import pickle
import struct
from typing import Any, Literal, NamedTuple

from orchestrator.domain.failure import Code
from orchestrator.providers.local.model import Report

NUMBER = struct.Struct("Q")


def frame(messages: list[Any]) -> list[bytes]:
    body = pickle.dumps(messages, pickle.HIGHEST_PROTOCOL)
    return [NUMBER.pack(len(body)), body]


class Load(NamedTuple):
    model: str
    device: str
    options: dict[str, Any]


class Request(NamedTuple):
    id: int
    model: str
    prompt: str
    params: dict[str, Any]
    seed: int
    inputs: list[bytes]
    mask: bytes | None


class Batch(NamedTuple):
    number: int
    requests: list[Request]


class Recalled(NamedTuple):
    number: int


class Cancelled(NamedTuple):
    request_id: int


class Loaded(NamedTuple):
    per_request: frozenset[str]


class Reported(NamedTuple):
    request_id: int
    what: Report
    value: Any


class Pixels(NamedTuple):
    """Encoded by the worker, so that the model's process can go on to the next batch."""

    width: int
    height: int
    bands: int
    data: bytes


class Refused(NamedTuple):
    code: Code
    message: str


Made = list[str | bytes | Pixels]


class Done(NamedTuple):
    results: list[Made | Refused]


class Raised(NamedTuple):
    """`load` or `generate` raised. After a `fatal` error the process exits."""

    cause: Literal["refusal", "memory", "fatal", "other"]
    code: Code
    message: str
    traceback: str
