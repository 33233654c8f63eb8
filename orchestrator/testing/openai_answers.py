"""Successful answers in OpenAI's protocol."""

import re
import time
from collections.abc import Callable, Sequence
from typing import Any

import pybase64

from orchestrator.testing.pictures import draw_picture
from orchestrator.testing.replies import ReceivedCall, Reply

ENDPOINTS = ("images/generations", "images/edits", "chat/completions")


def success(call: ReceivedCall, reply: Reply, publish: Callable[[bytes], str]) -> dict[str, Any]:
    """`publish` gives a URL that serves the bytes."""
    if call.path.endswith("chat/completions"):
        return _chat(call, reply, publish)
    data = [
        {"url": publish(image)}
        if reply.links
        else {"b64_json": pybase64.b64encode_as_string(image)}
        for image in _images(call, reply)
    ]
    return {"created": int(time.time()), "data": data}


def _chat(call: ReceivedCall, reply: Reply, publish: Callable[[bytes], str]) -> dict[str, Any]:
    text = f"A simulated answer to: {call.prompt}" if reply.text is None else reply.text
    message: dict[str, Any] = {"role": "assistant", "content": text, "refusal": None}
    if "image" in call.fields.get("modalities", ()):
        link = publish if reply.links else _data_uri
        message["images"] = [
            {"type": "image_url", "image_url": {"url": link(image)}}
            for image in _images(call, reply)
        ]
    asked, answered = len(call.prompt.split()), len(text.split())
    return {
        "id": "chatcmpl-simulated",
        "object": "chat.completion",
        "created": int(time.time()),
        "model": call.fields.get("model"),
        "choices": [
            {"index": index, "message": message, "finish_reason": "stop"}
            for index in range(call.fields.get("n", 1))
        ],
        "usage": {
            "prompt_tokens": asked,
            "completion_tokens": answered,
            "total_tokens": asked + answered,
        },
    }


def _images(call: ReceivedCall, reply: Reply) -> Sequence[bytes]:
    if reply.images is not None:
        return reply.images
    size = re.fullmatch(r"(\d{1,4})x(\d{1,4})", call.fields.get("size", ""))
    width, height = map(int, size.groups()) if size else (256, 256)
    count = int(call.fields.get("n", 1))
    return [draw_picture(f"{call.prompt} {number}", width, height) for number in range(count)]


def _data_uri(image: bytes) -> str:
    return f"data:image/png;base64,{pybase64.b64encode_as_string(image)}"
