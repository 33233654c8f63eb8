"""OpenAI's Images and Chat Completions."""

import time
from typing import Any

from orchestrator.providers.api import at
from orchestrator.testing.protocol import (
    NOT_FOUND,
    Protocol,
    data_uri,
    decoded,
    encoded,
    images_for,
    sized,
    text_for,
    tokens,
    where_transparent,
)
from orchestrator.testing.replies import Asked, ReceivedCall, Reply


class OpenAI(Protocol):
    generates = r"(.*/)?(images/generations|images/edits|chat/completions)"
    bad_key = Reply.error(401, "invalid_api_key", "Incorrect API key provided")

    def has_key(self, call: ReceivedCall, key: str) -> bool:
        return super().has_key(call, key) or call.headers.get("api-key") == key

    def understand(self, call: ReceivedCall) -> Asked:
        fields = call.fields
        asked = Asked(
            prompt=fields.get("prompt", ""),
            n=int(fields.get("n", 1)),
            seed=int(fields["seed"]) if "seed" in fields else None,
            negative_prompt=fields.get("negative_prompt"),
            max_tokens=fields.get("max_completion_tokens") or fields.get("max_tokens"),
            temperature=fields.get("temperature"),
            inputs=[data for part, _, data in call.files if part != "mask"],
            mask=next((where_transparent(d) for part, _, d in call.files if part == "mask"), None),
            **sized(fields.get("size")) or sized(at(fields, "image_config", "aspect_ratio"), ":"),
        )
        for message in fields.get("messages", ()):
            content = message["content"]
            parts: Any = [{"text": content}] if isinstance(content, str) else content
            text = "".join(part.get("text", "") for part in parts)
            asked.inputs += [decoded(p["image_url"]["url"]) for p in parts if "image_url" in p]
            if message["role"] == "system":
                asked.system = text
            else:
                asked.history.append({"role": message["role"], "content": text})
        if asked.history:
            asked.prompt = asked.history.pop()["content"]
        return asked

    def succeed(self, call: ReceivedCall, reply: Reply) -> Reply:
        if call.path.endswith("chat/completions"):
            return self._chat(call, reply)
        data = [
            {"url": self.publish(image)} if reply.links else {"b64_json": encoded(image)}
            for image in images_for(call, reply)
        ]
        return Reply(json={"created": int(time.time()), "data": data})

    def serve(self, call: ReceivedCall) -> Reply:
        if call.path != "models":
            return NOT_FOUND
        listed = [
            {"id": name, "object": "model", "created": 0, "owned_by": "simulator"}
            for name in sorted(self.models)
        ]
        return Reply(json={"object": "list", "data": listed})

    def _chat(self, call: ReceivedCall, reply: Reply) -> Reply:
        text, indexes = text_for(call, reply), range(call.asked.n)
        head = {"id": "chatcmpl-1", "created": int(time.time()), "model": call.fields.get("model")}
        asked, answered = len(tokens(call.prompt)), len(tokens(text)) * call.asked.n
        usage = {
            "prompt_tokens": asked,
            "completion_tokens": answered,
            "total_tokens": asked + answered,
        }
        if call.fields.get("stream"):
            head["object"] = "chat.completion.chunk"
            deltas = [{"role": "assistant"}, *({"content": token} for token in tokens(text)), {}]
            events: list[Any] = [
                head | {"choices": [_delta(index, delta)]} for delta in deltas for index in indexes
            ]
            if at(call.fields, "stream_options", "include_usage"):
                events.append(head | {"choices": [], "usage": usage})
            return Reply(events=[*events, "[DONE]"])
        message: dict[str, Any] = {"role": "assistant", "content": text, "refusal": None}
        if "image" in call.fields.get("modalities", ()):
            links = map(self.publish if reply.links else data_uri, images_for(call, reply))
            message["images"] = [{"type": "image_url", "image_url": {"url": url}} for url in links]
        choices = [{"index": i, "message": message, "finish_reason": "stop"} for i in indexes]
        return Reply(json=head | {"object": "chat.completion", "choices": choices, "usage": usage})


def _delta(index: int, delta: dict[str, str]) -> dict[str, Any]:
    return {"index": index, "delta": delta, "finish_reason": None if delta else "stop"}
