"""What a routes file says about an `openai` provider and its members."""

from typing import Literal

from orchestrator.domain.generation import MediaKind
from orchestrator.providers.entries import HttpEntry
from orchestrator.routing.abilities import Abilities
from orchestrator.routing.entries import MemberEntry

_IMAGE_PARAMS = ("background", "quality", "moderation", "output_format", "output_compression")
_CHAT_PARAMS = ("top_p", "stop", "response_format", "reasoning_effort", "verbosity")


class OpenAIMember(MemberEntry):
    # The endpoint that an image route calls.
    api: Literal["images", "chat"] | None = None


class OpenAIEntry(HttpEntry):
    endpoints = "chat/completions|images/generations|images/edits"

    base_url: str = "https://api.openai.com/v1"
    max_tokens_field: Literal["max_tokens", "max_completion_tokens"] | None = None
    stream: bool = True

    def abilities(self, kind: MediaKind, member: OpenAIMember) -> Abilities:
        chat = ("inputs", "seed", "system", "temperature")
        if kind == "text":
            # OpenAI's newer models refuse `n`, and some other servers ignore it.
            each = member.outputs_per_call or 1
            return Abilities({*chat, "history", "max_tokens", *_CHAT_PARAMS}, outputs_per_call=each)
        if self.image_api(member.api) == "chat":
            return Abilities({*chat, "size"}, outputs_per_call=1)
        features = {"inputs", "mask", "size", *_IMAGE_PARAMS}
        return Abilities(features, outputs_per_call=10)

    def image_api(self, chosen: str | None) -> str:
        return chosen or ("chat" if self.is_at("openrouter.ai") else "images")

    def token_limit_field(self) -> str:
        # OpenAI's reasoning models refuse the older name. Some other servers know only that one,
        # and would silently run with no limit.
        newer = self.is_at("openai.com") or self.is_azure()
        return self.max_tokens_field or ("max_completion_tokens" if newer else "max_tokens")

    def is_azure(self) -> bool:
        return self.is_at("azure.com", "azure.us", "azure.cn")
