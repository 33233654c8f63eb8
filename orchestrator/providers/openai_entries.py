"""What a routes file says about an `openai` provider and its members."""

import re
from typing import Annotated, Literal
from urllib.parse import parse_qs, urlsplit

import httpx
from pydantic import Field, field_validator

from orchestrator.domain.generation import MediaKind
from orchestrator.routing.entries import MemberEntry, ProviderEntry

HeaderName = Annotated[str, Field(pattern=r"^[A-Za-z0-9_-]+$")]
_CREDENTIAL = re.compile(r"auth|key|token|secret|password|cookie|^sig$", re.IGNORECASE)
_NAME_THE_KEY = "must hold no credentials; name the key with api_key_env or api_key_file"


class OpenAIMember(MemberEntry):
    # The endpoint that an image route calls.
    api: Literal["images", "chat"] | None = None


class OpenAIEntry(ProviderEntry):
    base_url: str = "https://api.openai.com/v1"
    auth_header: HeaderName | None = None
    headers: dict[HeaderName, Annotated[str, Field(pattern=r"^[ -~]*$")]] = Field(default={})
    max_tokens_field: Literal["max_tokens", "max_completion_tokens"] | None = None

    @field_validator("base_url")
    @classmethod
    def _plain_http_url(cls, url: str) -> str:
        parts = urlsplit(url)
        if "@" in parts.netloc or any(map(_CREDENTIAL.search, parse_qs(parts.query))):
            raise ValueError(_NAME_THE_KEY)
        valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        if not valid or re.search(r"[\s#]", url):
            raise ValueError("expected a URL such as https://api.openai.com/v1")
        if endpoint := re.search("/(chat/completions|images/generations|images/edits)", parts.path):
            raise ValueError(f"leave {endpoint[0]} out; it is added for each call")
        try:
            httpx.URL(url)
        except httpx.InvalidURL as error:
            raise ValueError(str(error)) from None
        return url

    @field_validator("headers")
    @classmethod
    def _no_credentials(cls, headers: dict[str, str]) -> dict[str, str]:
        if any(map(_CREDENTIAL.search, headers)):
            raise ValueError(f"{_NAME_THE_KEY}, and its header with auth_header")
        return headers

    def features(self, kind: MediaKind, member: OpenAIMember) -> set[str]:
        if kind == "text":
            return {"inputs", "n", "seed", "system", "max_tokens", "temperature"}
        if self.image_api(member.api) == "chat":
            return {"inputs", "size", "seed", "system", "temperature"}
        return {"inputs", "mask", "size", "n"}

    def image_api(self, chosen: str | None) -> str:
        return chosen or ("chat" if self._is_at("openrouter.ai") else "images")

    def token_limit_field(self) -> str:
        # OpenAI's reasoning models refuse the older name. Some other servers know only that one,
        # and would silently run with no limit.
        newer = self._is_at("openai.com", "azure.com", "azure.us", "azure.cn")
        return self.max_tokens_field or ("max_completion_tokens" if newer else "max_tokens")

    def _is_at(self, *domains: str) -> bool:
        return f".{urlsplit(self.base_url).hostname}".endswith(tuple(f".{d}" for d in domains))
