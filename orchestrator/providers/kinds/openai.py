"""OpenAI's Images and Chat Completions protocols, and the servers that copy them."""

import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from orchestrator.domain.failure import Code, Failure
from orchestrator.providers import media, sizes
from orchestrator.providers.adapter import Unchecked
from orchestrator.providers.api import HttpAdapter, Refusal, at
from orchestrator.providers.call import Answer, Call, Turn
from orchestrator.providers.http import Reply, cut_short, parse_json
from orchestrator.providers.kinds import openai_errors
from orchestrator.providers.kinds.openai_entries import OpenAIEntry, OpenAIMember
from orchestrator.routing.snapshot import Member

_COMPLETE = ("stop", "eos", "eos_token", "end_turn", "stop_sequence")
_MARKDOWN_IMAGE = re.compile(r"!\[[^\[\]]*\]\(((?:data:|https?://)[^()\s]+)\)")


class OpenAI(HttpAdapter):
    entry_type = OpenAIEntry
    member_type = OpenAIMember
    entry: OpenAIEntry

    def classify(self, status: int, body: Any) -> Code | None:
        return openai_errors.classify(status, body)

    async def generate(self, call: Call) -> Answer:
        chat = call.kind == "text" or self.entry.image_api(call.member.options.get("api")) == "chat"
        body = await self._chat(call) if chat else (await self._images(call)).json()
        call.receipt.usage = body.get("usage")
        if body.get("error"):
            raise self._error_in(body)
        if chat:
            return _read_each(call, body["choices"], partial(self._read_choice, call))
        return _read_each(call, body["data"], _read_image)

    async def check(self, members: Sequence[Member]) -> str:
        if self.entry.is_at("openrouter.ai"):  # Its list of models needs no key.
            await self.ask("key")
            return "its key works"
        try:
            listed = {model["id"] for model in (await self.ask("models")).json()["data"] or ()}
        except Refusal as refusal:
            if refusal.reply.status in (404, 405) or "api.model.read" in refusal.message:
                raise Unchecked(f"it answers, but lists no models: {refusal.message}") from None
            raise
        unlisted = {m.model for m in members if not listed & {m.model, f"{m.model}:latest"}}
        if unlisted and not self.entry.is_azure():  # Azure lists no deployments.
            raise Unchecked(f"it answers, but does not list {', '.join(sorted(unlisted))}")
        return "it answers, and lists its models"

    async def _images(self, call: Call) -> Reply:
        fields = _fields(call, call.params, prompt=call.prompt)
        if not call.inputs:
            return await self.buy(call, "images/generations", json=fields)
        part = "image" if len(call.inputs) == 1 else "image[]"
        files = [(part, str(number), image) for number, image in enumerate(call.inputs, 1)]
        if call.mask:
            files.append(("mask", "mask", await media.mask_for(call, "transparent")))
        return await self.buy(call, "images/edits", form=fields, files=files)

    async def _chat(self, call: Call) -> Any:
        params = call.params_but_history()
        messages = [{"role": turn.role, "content": _chat_content(turn)} for turn in call.turns()]
        if system := params.pop("system", None):
            messages.insert(0, {"role": "system", "content": system})
        if "max_tokens" in params:
            params[self.entry.token_limit_field()] = params.pop("max_tokens")
        if call.kind == "image":
            params["modalities"] = ["image", "text"]
            if size := params.pop("size", None):
                params["image_config"] = {
                    "aspect_ratio": sizes.nearest_ratio(size, sizes.CHAT_RATIOS)
                }
        elif self.entry.stream:
            params |= {"stream": True, "stream_options": {"include_usage": True}}
        stream = _Stream(call)
        on_event = stream.add if "stream" in params else None
        fields = _fields(call, params, messages=messages)
        reply = await self.buy(call, "chat/completions", on_event, json=fields)
        return stream.whole() if reply.streamed else reply.json()

    def _read_choice(self, call: Call, choice: Any, answer: Answer) -> None:
        ended = choice.get("finish_reason")
        if choice.get("error") or ended in ("error", "abort"):
            raise self._error_in({"error": choice.get("error") or "the provider gave up"})
        message = choice.get("message") or {}
        if message.get("refusal") or ended == "content_filter":
            said = message.get("refusal") or "stopped by the provider's content filter"
            raise Failure("content_policy", str(said), billed="maybe")
        text = _plain(message.get("content"))

        if call.kind == "image":
            links = [image["image_url"]["url"] for image in message.get("images") or []]
            links = links or _MARKDOWN_IMAGE.findall(text)
            if not links:
                raise Failure("no_output", f"the answer holds no image: {text}", billed="maybe")
            answer.images += links
        elif text.strip():
            answer.texts.append(text)
            if ended and ended not in _COMPLETE:
                call.warn_of_ending(ended, at_limit=ended in ("length", "model_length"))
        else:
            message = f"the text is empty (finish_reason: {ended})"
            raise Failure("no_output", message, billed="maybe")

    def _error_in(self, body: Any) -> Failure:
        # OpenRouter has sent its 200 already, and puts the real status in the body.
        return self.error_inside(at(body, "error", "code"), {"error": body["error"]})


class _Stream:
    """Gathers chunks into the answer that would have come whole."""

    def __init__(self, call: Call) -> None:
        self._call = call
        self._texts: defaultdict[int, list[str]] = defaultdict(list)
        self._refusals: defaultdict[int, str] = defaultdict(str)
        self._endings: dict[int, Any] = {}
        self._body: dict[str, Any] = {}
        self._done = False

    def add(self, data: str) -> bool:
        if data == "[DONE]":
            self._done = True
            return True
        chunk = parse_json(data)
        if "error" in chunk or "usage" in chunk:
            self._body |= {name: chunk[name] for name in ("error", "usage") if chunk.get(name)}
            self._call.receipt.usage = self._body.get("usage")
        for choice in chunk.get("choices") or ():
            index, delta = choice.get("index") or 0, choice.get("delta") or {}
            if text := _plain(delta.get("content")):
                self._texts[index].append(text)
                self._call.report_text(text, index)
            if delta.get("refusal"):
                self._refusals[index] += delta["refusal"]
            if choice.get("finish_reason") or choice.get("error"):
                self._endings[index] = choice
        return "error" in self._body

    def whole(self) -> dict[str, Any]:
        indexes = sorted({*self._texts, *self._refusals, *self._endings})
        # Some servers send no [DONE], and then every choice that began must have said why it ended.
        all_ended = bool(indexes) and len(self._endings) == len(indexes)
        if not (self._done or all_ended or "error" in self._body):
            raise cut_short()
        choices = [
            self._endings.get(index, {})
            | {
                "message": {
                    "content": "".join(self._texts[index]),
                    "refusal": self._refusals[index],
                }
            }
            for index in indexes
        ]
        return self._body | {"choices": choices}


def _fields(call: Call, params: dict[str, Any], **request: Any) -> dict[str, Any]:
    return params | call.member.extra_body | request | {"model": call.member.model}


def _chat_content(turn: Turn) -> Any:
    if not turn.images:
        return turn.text
    images = [{"type": "image_url", "image_url": {"url": media.data_uri(i)}} for i in turn.images]
    return [{"type": "text", "text": turn.text}, *images] if turn.text else images


def _plain(content: Any) -> str:
    if isinstance(content, str):
        return content
    return "".join(part["text"] for part in content or () if part["type"] == "text")


def _read_each(call: Call, items: Any, read: Callable[[Any, Answer], None]) -> Answer:
    answer = Answer()
    failures: list[Exception] = []
    for item in items or []:
        try:
            read(item, answer)
        except (Failure, AttributeError, LookupError, TypeError) as failure:
            failures.append(failure)  # The other items are paid for, and are kept.
    if failures and not answer.images and not answer.texts:
        raise failures[0]
    answer.withheld = len(failures)
    call.receipt.warnings += [f"an output was left out: {failure}" for failure in failures]
    return answer


def _read_image(item: Any, answer: Answer) -> None:
    if item.get("b64_json"):
        answer.images.append(media.from_base64(item["b64_json"]))
    elif item.get("url"):
        answer.images.append(item["url"])
