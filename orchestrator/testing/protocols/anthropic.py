"""Anthropic's Messages API."""

import secrets
from typing import Any

from orchestrator.testing.protocol import (
    Protocol,
    decoded,
    text_for,
    tokens,
)
from orchestrator.testing.replies import Asked, NamedEvent, ReceivedCall, Reply


def _error(status: int, kind: str, message: str) -> Reply:
    return Reply(status=status, json={"type": "error", "error": {"type": kind, "message": message}})


class Anthropic(Protocol):
    generates = "messages"
    bad_key = _error(401, "authentication_error", "invalid API key")

    def has_key(self, call: ReceivedCall, key: str) -> bool:
        return super().has_key(call, key) or call.headers.get("x-api-key") == key

    def understand(self, call: ReceivedCall) -> Asked:
        *earlier, last = call.fields["messages"]
        blocks = [block for message in (*earlier, last) for block in _blocks(message)]
        return Asked(
            prompt=_text(last),
            history=[{"role": message["role"], "content": _text(message)} for message in earlier],
            system=call.fields.get("system"),
            max_tokens=call.fields["max_tokens"],
            temperature=call.fields.get("temperature"),
            inputs=[decoded(block["source"]["data"]) for block in blocks if "source" in block],
        )

    def succeed(self, call: ReceivedCall, reply: Reply) -> Reply:
        if "temperature" in call.fields and call.headers["anthropic-version"] != "2023-06-01":
            return _error(400, "invalid_request_error", "temperature is not supported")
        text, headers = text_for(call, reply), {"request-id": f"req_{secrets.token_hex(8)}"}
        usage = {"input_tokens": len(tokens(call.prompt)), "output_tokens": len(tokens(text))}
        ending = {"stop_reason": "end_turn", "stop_sequence": None}
        head = {
            "id": "msg_1",
            "type": "message",
            "role": "assistant",
            "model": call.fields["model"],
        }
        if not call.fields.get("stream"):
            content = [{"type": "text", "text": text}]
            return Reply(json=head | ending | {"content": content, "usage": usage}, headers=headers)
        opening = head | {"content": [], "usage": usage | {"output_tokens": 1}}
        events = [
            event("message_start", message=opening),
            event("content_block_start", index=0, content_block={"type": "text", "text": ""}),
            event("ping"),
            *(
                event("content_block_delta", index=0, delta={"type": "text_delta", "text": token})
                for token in tokens(text)
            ),
            event("content_block_stop", index=0),
            event("message_delta", delta=ending, usage={"output_tokens": usage["output_tokens"]}),
            event("message_stop"),
        ]
        return Reply(events=events, headers=headers)

    def serve(self, call: ReceivedCall) -> Reply:
        if call.path == "models":
            listed = [{"type": "model", "id": name} for name in self.models]
            return Reply(json={"data": listed, "has_more": False})
        name = call.path.removeprefix("models/")
        if name in self.models:
            return Reply(json={"type": "model", "id": name})
        return _error(404, "not_found_error", f"model: {name}")


def _blocks(message: Any) -> Any:
    content = message["content"]
    return [{"text": content}] if isinstance(content, str) else content


def _text(message: Any) -> str:
    return "".join(block.get("text", "") for block in _blocks(message))


def event(name: str, **fields: Any) -> NamedEvent:
    return NamedEvent(name, {"type": name, **fields})
