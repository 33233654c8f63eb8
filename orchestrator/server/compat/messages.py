"""Turns the messages of a chat into a job's prompt, system, history and inputs."""

from itertools import count, groupby
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, ConfigDict, Field, model_validator

from orchestrator.server.bodies import Body, Image
from orchestrator.server.errors import invalid


class ImageUrl(Body):
    url: Image
    detail: Literal["auto"] | None = None


class Part(Body):
    type: Literal["text", "image_url"]
    text: str = ""
    image_url: ImageUrl | None = None

    @model_validator(mode="after")
    def _fits_its_type(self) -> Self:
        if (self.type == "image_url") != bool(self.image_url) or (self.image_url and self.text):
            raise ValueError(f"a part of the type {self.type} has that field, and no other")
        return self


def _as_parts(content: object) -> object:
    return [Part(type="text", text=content)] if isinstance(content, str) else content


class Message(Body):
    # Programs send our own answers back, with every field that their client has for a message.
    model_config = ConfigDict(extra="allow")

    role: Literal["system", "developer", "user", "assistant"]
    content: Annotated[
        list[Part],
        Field(fail_fast=True),
        BeforeValidator(_as_parts, json_schema_input_type=str | list[Part]),
    ]

    @property
    def text(self) -> str:
        """A job's images come apart from its text, so those inside it leave their numbers there."""
        parts = [part for part in self.content if part.text or part.image_url]
        if len(list(groupby(bool(part.image_url) for part in parts))) <= 2:
            return "\n".join(part.text for part in parts if part.text)
        numbers = count(1)
        return "\n".join(part.text or f"[image {next(numbers)}]" for part in parts)

    @property
    def images(self) -> list[bytes]:
        return [part.image_url.url for part in self.content if part.image_url]

    @property
    def instructs(self) -> bool:
        return self.role in ("system", "developer")


def as_request(messages: list[Message]) -> dict[str, Any]:
    for number, message in enumerate(messages):
        _check(f"messages.{number}", message)
    start = next((n for n, message in enumerate(messages) if not message.instructs), len(messages))
    chat = messages[start:]
    if any(message.instructs for message in chat):
        raise invalid("messages", "may have system messages only at their start")
    if not chat or chat[-1].role != "user":
        raise invalid("messages", "must end with one of the user's")
    if not chat[-1].text.strip():
        raise invalid("messages", "must end with one that has text")
    return {
        "prompt": chat[-1].text,
        "system": "\n\n".join(message.text for message in messages[:start] if message.text) or None,
        "history": list(map(_earlier, chat[:-1])),
        "inputs": [image for message in chat for image in message.images],
    }


def _check(where: str, message: Message) -> None:
    for name, value in (message.model_extra or {}).items():
        if value not in (None, []) and name != "parsed":  # Which only repeats the content.
            raise invalid(f"{where}.{name[:200]}", "is not supported")
    if message.images and message.role != "user":
        raise invalid(where, "has an image, which only a user's message may")


def _earlier(message: Message) -> dict[str, Any]:
    inputs = {"inputs": len(message.images)} if message.images else {}
    return {"role": message.role, "content": message.text, **inputs}
