"""Google's Gemini API."""

import secrets
from typing import Any

from orchestrator.providers.api import at
from orchestrator.testing.protocol import (
    NOT_FOUND,
    Protocol,
    decoded,
    encoded,
    images_for,
    sized,
    text_for,
    tokens,
)
from orchestrator.testing.replies import Asked, ReceivedCall, Reply

_ROLES = {"user": "user", "model": "assistant"}


class Gemini(Protocol):
    generates = r"models/[^/]+:(generateContent|streamGenerateContent)"
    bad_key = Reply(
        status=400,
        json={
            "error": {
                "code": 400,
                "message": "API key not valid.",
                "status": "INVALID_ARGUMENT",
                "details": [
                    {
                        "@type": "type.googleapis.com/google.rpc.ErrorInfo",
                        "reason": "API_KEY_INVALID",
                    }
                ],
            }
        },
    )

    def has_key(self, call: ReceivedCall, key: str) -> bool:
        return call.headers.get("x-goog-api-key") == key

    def understand(self, call: ReceivedCall) -> Asked:
        config = call.fields.get("generationConfig", {})
        *earlier, last = call.fields["contents"]
        parts = [part for content in (*earlier, last) for part in content["parts"]]
        system = at(call.fields, "systemInstruction", "parts")
        asked = Asked(
            prompt=_text(last),
            history=[{"role": _ROLES[each["role"]], "content": _text(each)} for each in earlier],
            seed=config.get("seed"),
            system=system and system[0]["text"],
            max_tokens=config.get("maxOutputTokens"),
            temperature=config.get("temperature"),
            **sized(at(config, "imageConfig", "aspectRatio"), ":"),
        )
        for part in filter(lambda part: "inlineData" in part, parts):
            # Google reads both alphabets of base64, and its own client sends the one for URLs.
            image = decoded(part["inlineData"]["data"].replace("-", "+").replace("_", "/"))
            if "MASK" in part.get("imageMetadata", {}).values():
                asked.mask = image
            else:
                asked.inputs.append(image)
        return asked

    def succeed(self, call: ReceivedCall, reply: Reply) -> Reply:
        parts: list[Any] = [{"text": token} for token in tokens(text_for(call, reply))]
        if "IMAGE" in (at(call.fields, "generationConfig", "responseModalities") or ()):
            parts += [
                {"inlineData": {"mimeType": "image/png", "data": encoded(image)}}
                for image in images_for(call, reply)
            ]
        asked = len(tokens(call.prompt))
        usage = {
            "promptTokenCount": asked,
            "candidatesTokenCount": len(parts),
            "totalTokenCount": asked + len(parts),
        }
        head = {"responseId": secrets.token_hex(8), "usageMetadata": usage}
        if call.query.get("alt") != "sse":
            return Reply(json=head | _candidate(parts, finishReason="STOP"))
        pieces = [_candidate([part]) for part in parts[:-1]]
        return Reply(events=[*pieces, head | _candidate(parts[-1:], finishReason="STOP")])

    def serve(self, call: ReceivedCall) -> Reply:
        if call.path == "models":
            return Reply(json={"models": [{"name": f"models/{name}"} for name in self.models]})
        is_known = call.path.removeprefix("models/") in self.models
        return Reply(json={"name": call.path}) if is_known else NOT_FOUND


def _text(content: Any) -> str:
    return "".join(part.get("text", "") for part in content["parts"])


def _candidate(parts: list[Any], **more: str) -> dict[str, Any]:
    return {"candidates": [{"content": {"role": "model", "parts": parts}, "index": 0, **more}]}
