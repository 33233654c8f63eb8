"""Google's Gemini API."""

from collections.abc import Sequence
from typing import Any
from urllib.parse import quote

from orchestrator.domain.failure import Code, Failure
from orchestrator.domain.generation import MediaKind
from orchestrator.providers import media, sizes
from orchestrator.providers.api import HttpAdapter, at, merged
from orchestrator.providers.call import Answer, Call, InputImage, Turn
from orchestrator.providers.entries import HttpEntry
from orchestrator.providers.http import cut_short, parse_json, seconds
from orchestrator.routing.abilities import Abilities
from orchestrator.routing.entries import MemberEntry
from orchestrator.routing.snapshot import Member

_OWN_PARAMS = ("topP", "topK", "stopSequences", "thinkingConfig")
_TRUNCATED = ("MAX_TOKENS", "CONTINUATION")
_BLOCKED = {
    *("SAFETY", "PROHIBITED_CONTENT", "BLOCKLIST", "SPII", "RECITATION", "ESCALATION"),
    *("IMAGE_SAFETY", "IMAGE_PROHIBITED_CONTENT", "IMAGE_RECITATION"),
}


class GeminiEntry(HttpEntry):
    api_version = "v1beta"
    endpoints = "models|openai"

    base_url: str = "https://generativelanguage.googleapis.com/v1beta"
    stream: bool = True

    def abilities(self, kind: MediaKind, member: MemberEntry) -> Abilities:
        features = {"inputs", "seed", "system", "temperature", *_OWN_PARAMS}
        if kind == "text":
            return Abilities({*features, "history", "max_tokens"}, optional=(), outputs_per_call=1)
        # Google does not say which models take a mask.
        return Abilities({*features, "size", "imageSize"}, optional=("mask",), outputs_per_call=1)


class Gemini(HttpAdapter):
    entry_type = GeminiEntry
    entry: GeminiEntry

    def credentials(self, key: str) -> dict[str, str]:
        return {"x-goog-api-key": key}

    def classify(self, status: int, body: Any) -> Code | None:
        error = at(body, "error")
        message, details = str(at(error, "message")), _details(body)
        if any(at(detail, "reason") == "API_KEY_INVALID" for detail in details):
            return "unauthorized"
        quotas = str([at(v, "quotaId") for d in details for v in at(d, "violations") or ()])
        # Any 429 may mention billing, so that word proves nothing.
        lasting = "PerDay" in quotas or "Daily" in quotas or "limit: 0" in message
        if status == 429 and (lasting or "prepayment credits" in message):
            return "quota"
        return "quota" if at(error, "status") == "FAILED_PRECONDITION" else None

    def named_wait(self, body: Any) -> float | None:
        delays = (str(at(detail, "retryDelay")).removesuffix("s") for detail in _details(body))
        return next(filter(None, map(seconds, delays)), None)

    async def generate(self, call: Call) -> Answer:
        reader = _Reader(self, call)
        streaming = call.kind == "text" and self.entry.stream
        path = _model_path(call.member) + (
            ":streamGenerateContent?alt=sse" if streaming else ":generateContent"
        )
        on_event = (lambda data: reader.add(parse_json(data))) if streaming else None
        reply = await self.buy(call, path, on_event, json=await _request(call))
        if not reply.streamed:
            reader.add(reply.json())
        elif not reader.ended:
            raise cut_short()
        return reader.answer()

    async def check(self, members: Sequence[Member]) -> str:
        for path in sorted(set(map(_model_path, members))) or ["models"]:
            await self.ask_json(path)
        return "its key works, and it has its members' models"


class _Reader:
    """Takes a whole answer, or each piece of a stream."""

    def __init__(self, adapter: Gemini, call: Call) -> None:
        self.ended: str | None = None
        self._adapter = adapter
        self._call = call
        self._said = ""
        self._texts: list[str] = []
        self._images: list[bytes | str] = []

    def add(self, body: Any) -> None:
        receipt = self._call.receipt
        receipt.request_id = body.get("responseId") or receipt.request_id
        receipt.usage = body.get("usageMetadata") or receipt.usage
        if body.get("error"):
            raise self._adapter.error_inside(at(body, "error", "code"), body)
        if blocked := at(body, "promptFeedback", "blockReason"):
            raise Failure("content_policy", f"the prompt was blocked: {blocked}", billed="maybe")
        for candidate in (body.get("candidates") or [])[:1]:
            self.ended = candidate.get("finishReason") or self.ended
            self._said = candidate.get("finishMessage") or self._said
            for part in at(candidate, "content", "parts") or ():
                if not part.get("thought"):  # Thoughts hold reasoning, and draft images.
                    self._add_part(part)

    def _add_part(self, part: Any) -> None:
        if self._call.kind == "image" and "inlineData" in part:
            self._images.append(media.from_base64(part["inlineData"]["data"]))
        elif text := part.get("text"):
            self._texts.append(text)
            if self._call.kind == "text":
                self._call.report_text(text)

    def answer(self) -> Answer:
        text = "".join(self._texts)
        why = f"finishReason {self.ended} {self._said}"
        if self.ended in _BLOCKED:
            raise Failure("content_policy", why, billed="maybe")
        if self.ended == "PUP_LIMITED_DISABLED":
            raise Failure("unauthorized", f"the account is restricted: {why}")
        if self._images:
            return Answer(images=self._images)
        if self._call.kind == "text" and text.strip() and self.ended in (None, "STOP", *_TRUNCATED):
            if self.ended in _TRUNCATED:
                self._call.warn_of_ending(self.ended, at_limit=True)
            return Answer(texts=[text])
        raise Failure("no_output", f"no {self._call.kind} came: {why} {text}", billed="maybe")


async def _request(call: Call) -> dict[str, Any]:
    config = call.params_but_history()
    contents = list(map(_content, call.turns()))
    if call.mask:
        parts = contents[-1]["parts"]
        parts[1]["imageMetadata"] = {"referenceType": "BASE_IMAGE"}
        mask = _inline(await media.mask_for(call))
        parts.append(mask | {"imageMetadata": {"referenceType": "MASK"}})
    body: dict[str, Any] = {}
    if system := config.pop("system", None):
        body["systemInstruction"] = {"role": "user", "parts": [{"text": system}]}
    if "max_tokens" in config:
        config["maxOutputTokens"] = config.pop("max_tokens")
    if "seed" in config:
        config["seed"] = call.seed_within(0, 2**31 - 1)
    if call.kind == "image":
        config["responseModalities"] = ["TEXT", "IMAGE"]
        if size := config.pop("size", None):
            config["imageConfig"] = {"aspectRatio": sizes.nearest_ratio(size, sizes.CHAT_RATIOS)}
        if "imageSize" in config:
            config.setdefault("imageConfig", {})["imageSize"] = config.pop("imageSize")
    body |= {"generationConfig": config} if config else {}
    return merged(body, call.member.extra_body) | {"contents": contents}


def _content(turn: Turn) -> dict[str, Any]:
    texts = [{"text": turn.text}] if turn.text else []
    role = "model" if turn.role == "assistant" else "user"
    return {"role": role, "parts": [*texts, *map(_inline, turn.images)]}


def _inline(image: InputImage) -> dict[str, Any]:
    return {"inlineData": {"mimeType": image.mime_type, "data": media.to_base64(image)}}


def _model_path(member: Member) -> str:
    return f"models/{quote(member.model.removeprefix('models/'), safe='')}"


def _details(body: Any) -> list[Any]:
    details = at(body, "error", "details")
    return details if isinstance(details, list) else []
