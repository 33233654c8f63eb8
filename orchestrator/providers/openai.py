"""OpenAI's Images and Chat Completions protocols, and the servers that copy them."""

import asyncio
import re
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any
from urllib.parse import quote

import httpx
from pydantic_core import to_json

from orchestrator.domain.failure import Failure
from orchestrator.domain.request import MAX_IMAGE_BYTES
from orchestrator.providers import media
from orchestrator.providers.adapter import Adapter, Answer, Call
from orchestrator.providers.http import Reply
from orchestrator.providers.openai_entries import OpenAIEntry, OpenAIMember
from orchestrator.providers.openai_errors import failure_of

_RATIOS = ("1:1", "2:3", "3:2", "3:4", "4:3", "4:5", "5:4", "9:16", "16:9", "21:9")
_MARKDOWN_IMAGE = re.compile(r"!\[[^\[\]]*\]\(((?:data:|https?://)[^()\s]+)\)")
_MAX_TEXT_BYTES = 16_000_000


class OpenAI(Adapter):
    entry_type = OpenAIEntry
    member_type = OpenAIMember
    entry: OpenAIEntry

    async def generate(self, call: Call) -> Answer:
        chat = call.kind == "text" or self.entry.image_api(call.member.options.get("api")) == "chat"
        build = self._chat_request if chat else self._images_request
        # Encoding images takes long enough to hold up other jobs.
        request = await asyncio.to_thread(build, call) if call.inputs else build(call)
        image_bytes = MAX_IMAGE_BYTES * 4 // 3 * call.n if call.kind == "image" else 0
        reply = await self.http.send(request, self.entry.timeout, _MAX_TEXT_BYTES + image_bytes)
        request_id = reply.headers.get("x-request-id") or reply.headers.get("apim-request-id")
        try:
            answer = _read(reply, call, chat)
        except Failure as failure:
            failure.request_id = request_id
            raise
        answer.request_id = request_id
        return answer

    def _images_request(self, call: Call) -> httpx.Request:
        fields = _fields(call, dict(call.params), prompt=call.prompt)
        if not call.inputs:
            return self._post_json(call, "images/generations", fields)
        part = "image" if len(call.inputs) == 1 else "image[]"
        files = [
            (part, (f"{number}.{image.mime_type.split('/')[1]}", image.data, image.mime_type))
            for number, image in enumerate(map(media.still_and_upright, call.inputs), 1)
        ]
        if call.mask:
            files.append(("mask", ("mask.png", media.transparent_mask(call.mask), "image/png")))
        form = {k: v if isinstance(v, str) else to_json(v).decode() for k, v in fields.items()}
        request = self._post(call, "images/edits", {}, data=form, files=files)
        request.read()
        return request

    def _chat_request(self, call: Call) -> httpx.Request:
        params = dict(call.params)
        messages = [{"role": "user", "content": _chat_content(call)}]
        if system := params.pop("system", None):
            messages.insert(0, {"role": "system", "content": system})
        if "max_tokens" in params:
            params[self.entry.token_limit_field()] = params.pop("max_tokens")
        if call.kind == "image":
            params["modalities"] = ["image", "text"]
            if size := params.pop("size", None):
                params["image_config"] = {"aspect_ratio": media.nearest_ratio(size, _RATIOS)}
        return self._post_json(call, "chat/completions", _fields(call, params, messages=messages))

    def _post_json(self, call: Call, path: str, fields: dict[str, Any]) -> httpx.Request:
        return self._post(call, path, {"Content-Type": "application/json"}, content=to_json(fields))

    def _post(self, call: Call, path: str, headers: dict[str, str], **body: Any) -> httpx.Request:
        headers |= self.entry.headers
        if self.secret and self.entry.auth_header:
            headers[self.entry.auth_header] = self.secret
        elif self.secret:
            headers["Authorization"] = f"Bearer {self.secret}"
        url = _endpoint(self.entry.base_url, call.member.model, path)
        return httpx.Request("POST", url, headers=headers, **body)


@lru_cache(maxsize=1024)
def _endpoint(base_url: str, model: str, path: str) -> httpx.URL:
    # Azure's older URLs have the deployment in the path, and the API version in the query.
    base, mark, query = base_url.replace("{model}", quote(model, safe="")).partition("?")
    return httpx.URL(f"{base.rstrip('/')}/{path}{mark}{query}")


def _fields(call: Call, params: dict[str, Any], **request: Any) -> dict[str, Any]:
    if call.n == 1:
        params.pop("n", None)  # Some models refuse it even at its default.
    return params | call.member.extra_body | request | {"model": call.member.model}


def _chat_content(call: Call) -> Any:
    if not call.inputs:
        return call.prompt
    urls = [media.data_uri(media.still_and_upright(image)) for image in call.inputs]
    images = [{"type": "image_url", "image_url": {"url": url}} for url in urls]
    return [{"type": "text", "text": call.prompt}, *images]


def _read(reply: Reply, call: Call, chat: bool) -> Answer:
    body = reply.json()
    if not reply.ok or (isinstance(body, dict) and body.get("error")):
        raise failure_of(reply, body)
    try:
        if chat:
            answer = _read_each(body["choices"], partial(_read_choice, reply, call), "no choices")
        else:
            answer = _read_each(body["data"], _read_image, "no image came")
    except (AttributeError, KeyError, TypeError):
        message = "HTTP 200, but not an answer in OpenAI's format; check the provider's base_url"
        raise Failure("bad_output", message, billed="maybe") from None
    if isinstance(body.get("usage"), dict):
        answer.usage = body["usage"]
    return answer


def _read_each(items: Any, read: Callable[[Any, Answer], None], if_empty: str) -> Answer:
    answer = Answer()
    failures = []
    for item in items or []:
        try:
            read(item, answer)
        except Failure as failure:
            failures.append(failure)  # The other items are paid for, and are kept.
    if not answer.images and not answer.texts:
        raise failures[0] if failures else Failure("no_output", if_empty, billed="maybe")
    return answer


def _read_image(item: Any, answer: Answer) -> None:
    if item.get("b64_json"):
        answer.images.append(media.from_base64(item["b64_json"]))
    elif item.get("url"):
        answer.images.append(_image_at(item["url"]))


def _read_choice(reply: Reply, call: Call, choice: Any, answer: Answer) -> None:
    ended = choice.get("finish_reason")
    if choice.get("error") or ended == "error":
        raise failure_of(reply, choice)
    message = choice.get("message") or {}
    if message.get("refusal") or ended == "content_filter":
        said = message.get("refusal") or "stopped by the provider's content filter"
        raise Failure("content_policy", str(said), billed="maybe")
    text = message.get("content") or ""
    if not isinstance(text, str):
        text = "".join(part["text"] for part in text if part["type"] == "text")

    if call.kind == "image":
        links = [image["image_url"]["url"] for image in message.get("images") or []]
        links = links or _MARKDOWN_IMAGE.findall(text)
        if not links:
            raise Failure("no_output", f"the answer holds no image: {text}", billed="maybe")
        answer.images += map(_image_at, links)
    elif text.strip():
        answer.texts.append(text)
        if ended == "length":
            answer.warnings.append("the text was cut off at the token limit")
    else:
        raise Failure("no_output", f"the text is empty (finish_reason: {ended})", billed="maybe")


def _image_at(link: str) -> bytes | str:
    return media.from_base64(link) if link.startswith("data:") else link
