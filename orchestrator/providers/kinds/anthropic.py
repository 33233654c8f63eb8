"""Anthropic's Messages API."""

from collections.abc import Sequence
from typing import Any
from urllib.parse import quote

from orchestrator.domain.failure import Code, Failure
from orchestrator.domain.generation import MediaKind
from orchestrator.providers import media
from orchestrator.providers.api import HttpAdapter, at
from orchestrator.providers.call import Answer, Call, InputImage, Turn
from orchestrator.providers.entries import HttpEntry
from orchestrator.providers.http import cut_short, parse_json
from orchestrator.routing.abilities import Abilities
from orchestrator.routing.entries import MemberEntry
from orchestrator.routing.snapshot import Member

# The API demands a limit. Every model allows this one.
DEFAULT_MAX_TOKENS = 8192
_VERSION = {"anthropic-version": "2026-10-21"}
_VERSION_WITH_SAMPLING = {"anthropic-version": "2023-06-01"}
_AT_LIMIT = ("max_tokens", "model_context_window_exceeded")
# For errors inside a stream, which have no status of their own.
_STATUSES = {
    "invalid_request_error": 400,
    "authentication_error": 401,
    "billing_error": 402,
    "permission_error": 403,
    "not_found_error": 404,
    "request_too_large": 413,
    "rate_limit_error": 429,
    "timeout_error": 504,
    "overloaded_error": 529,
}


class AnthropicEntry(HttpEntry):
    api_version = "v1"
    endpoints = "messages"

    base_url: str = "https://api.anthropic.com/v1"
    stream: bool = True

    def abilities(self, kind: MediaKind, member: MemberEntry) -> Abilities:
        self.only_serves("text", kind)
        own = ("stop_sequences", "thinking", "output_config")
        features = {"inputs", "system", "history", "max_tokens", *own}
        # Recent models refuse a temperature.
        return Abilities(features, optional=("temperature",), outputs_per_call=1)


class Anthropic(HttpAdapter):
    entry_type = AnthropicEntry
    entry: AnthropicEntry

    def classify(self, status: int, body: Any) -> Code | None:
        message = str(at(body, "error", "message"))
        marker = str(at(body, "error", "details", "error_code"))
        if marker == "organization_on_hold":
            return "unauthorized"
        spent = message.startswith("You have reached your specified")
        spent = spent or "credit balance is too low" in message
        return "quota" if spent or marker.endswith("_spend_limit_reached") else None

    async def generate(self, call: Call) -> Answer:
        body = {"max_tokens": DEFAULT_MAX_TOKENS} | call.params_but_history()
        body |= call.member.extra_body
        body |= {"model": call.member.model, "messages": list(map(_message, call.turns()))}
        body |= {"stream": True} if self.entry.stream else {}
        samples = body.keys() & {"temperature", "top_p", "top_k"}
        headers = _VERSION_WITH_SAMPLING if samples else _VERSION
        stream = _Stream(call)
        on_event = stream.add if self.entry.stream else None
        reply = await self.buy(call, "messages", on_event, json=body, headers=headers)
        return self._read(call, stream.whole() if reply.streamed else reply.json())

    async def check(self, members: Sequence[Member]) -> str:
        await self.ask_json("models", headers=_VERSION)
        for name in sorted({member.model for member in members}):
            model = await self.ask_json(f"models/{quote(name, safe='')}", headers=_VERSION)
            if model.get("lifecycle") == "retired":
                raise Failure("model_not_found", f"{name} is retired")
        return "its key works, and it has its members' models"

    def _read(self, call: Call, message: Any) -> Answer:
        if message.get("error"):
            raise self.error_inside(_STATUSES.get(str(at(message, "error", "type")), 500), message)
        call.receipt.usage = message.get("usage")
        ended = message.get("stop_reason")
        if ended == "refusal":
            category = at(message, "stop_details", "category") or "no reason given"
            raise Failure("content_policy", f"the model refused: {category}", billed="maybe")
        if ended == "schema_enforcement_failed":
            raise Failure("no_output", "the text does not fit the schema asked for", billed="maybe")
        if ended not in (None, "end_turn", "stop_sequence"):
            call.warn_of_ending(ended, at_limit=ended in _AT_LIMIT)
        blocks = [block["text"] for block in message["content"] if block["type"] == "text"]
        return Answer(texts=["".join(blocks)])


class _Stream:
    """Gathers events into the message that would have come whole."""

    def __init__(self, call: Call) -> None:
        self._call = call
        self._message: dict[str, Any] = {}
        self._texts: list[str] = []
        self._done = False

    def add(self, data: str) -> bool:
        event = parse_json(data)
        if at(event, "delta", "type") == "text_delta":
            self._texts.append(event["delta"]["text"])
            self._call.report_text(self._texts[-1])
        elif event["type"] in ("message_start", "message_delta"):
            self._message |= event.get("delta") or {}
            usage = event.get("message", event).get("usage") or {}
            counted = {name: value for name, value in usage.items() if value is not None}
            self._call.receipt.usage = (self._call.receipt.usage or {}) | counted
        elif event["type"] in ("message_stop", "error"):
            self._message["error"] = event.get("error")
            self._done = True
        return self._done

    def whole(self) -> dict[str, Any]:
        if not self._done:
            raise cut_short()
        content = [{"type": "text", "text": "".join(self._texts)}]
        return self._message | {"content": content, "usage": self._call.receipt.usage}


def _message(turn: Turn) -> dict[str, Any]:
    texts = [{"type": "text", "text": turn.text}] if turn.text else []
    return {"role": turn.role, "content": [*map(_image_block, turn.images), *texts]}


def _image_block(image: InputImage) -> dict[str, Any]:
    source = {"type": "base64", "media_type": image.mime_type, "data": media.to_base64(image)}
    return {"type": "image", "source": source}
