"""The tables of a routes file. Each provider kind extends `ProviderEntry` and `MemberEntry`."""

import re
from typing import Annotated, Any, Literal, Self, get_args
from urllib.parse import parse_qs, urlsplit

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    JsonValue,
    field_validator,
    model_validator,
)

from orchestrator.domain.errors import unknown_name
from orchestrator.domain.generation import MediaKind, Money
from orchestrator.domain.request import MAX_INPUTS, MAX_LIMIT, MONEY_PLACES
from orchestrator.domain.times import read_span
from orchestrator.routing.abilities import Abilities
from orchestrator.routing.signing import PREFIX

_LOOKS_LIKE_A_KEY = re.compile(r"(?=.*[a-z])(?=.*\d)[\w-]{20,}")
CREDENTIAL = re.compile(r"auth|key|token|secret|password|cookie|^sig$", re.IGNORECASE)
# These carry the request itself, or change the shape of the answer.
RESERVED_FIELDS = frozenset({"model", "prompt", "messages", "stream", "image", "mask"})


def _to_seconds(value: object) -> object:
    if not isinstance(value, str):
        return value
    if (span := read_span(value)) is None:
        raise ValueError('expected seconds, or a time such as "90s", "10m" or "2h"')
    return span.total_seconds()


def _with_a_clear_unit(value: object) -> float:
    # Whoever writes 30 means days, and 6m months. Either would erase the route's whole history.
    span = read_span(value) if isinstance(value, str) else None
    if span is None or re.fullmatch(r"\s*[\d.]+ ?m\s*", str(value), re.IGNORECASE):
        raise ValueError('expected a time with a clear unit, such as "180d", "12h" or "30min"')
    return span.total_seconds()


def _not_reserved(name: str) -> str:
    if name in RESERVED_FIELDS:
        raise ValueError(f"{name!r} is set by the orchestrator itself")
    return name


def _host_and_port(value: str) -> str:
    if not re.fullmatch(r"([\w.-]+|\[[0-9a-fA-F:]+\]):\d{1,5}", value):
        raise ValueError(f"expected HOST:PORT, not {value!r}")
    return value.lower()


def check_url(url: str, if_credentials: str) -> None:
    try:
        parts = urlsplit(url)
        valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:  # Its own text quotes the port, which may be a part of a password.
        raise ValueError("its host or port is not valid") from None
    if "@" in parts.netloc or any(map(CREDENTIAL.search, parse_qs(parts.query))):
        raise ValueError(if_credentials)
    if not valid or re.search(r"[\s#]", url):
        raise ValueError("expected a URL that starts with https:// or http://")


def _is_a_variable(name: str) -> bool:
    return name.isidentifier() and not _LOOKS_LIKE_A_KEY.fullmatch(name)


Ending = Literal["succeeded", "failed", "cancelled"]
Seconds = Annotated[float, BeforeValidator(_to_seconds), Field(ge=0, le=365 * 86400)]
Period = Annotated[Seconds, Field(gt=0)]
Retention = Annotated[float, BeforeValidator(_with_a_clear_unit), Field(gt=0)]
Count = Annotated[int, Field(ge=1, le=MAX_LIMIT)]
Allowance = Annotated[int, Field(ge=0, le=MAX_LIMIT)]
Dollars = Annotated[Money, Field(ge=0, le=MAX_LIMIT, decimal_places=MONEY_PLACES, strict=False)]
BodyField = Annotated[str, AfterValidator(_not_reserved)]


class Entry(BaseModel):
    model_config = ConfigDict(frozen=True, strict=True, allow_inf_nan=False, defer_build=True)


class ProviderEntry(Entry):
    kind: str
    enabled: bool = True
    api_key_env: str | None = None
    api_key_file: str | None = None
    timeout: Period = 300
    run_timeout: Period = 1800
    max_concurrency: Count | None = None
    requests_per_minute: Count | None = None
    daily_budget: Dollars | None = None
    download_hosts: list[Annotated[str, AfterValidator(_host_and_port)]] = Field(default=[])

    @field_validator("api_key_env")
    @classmethod
    def _names_a_variable(cls, name: str | None) -> str | None:
        if name is not None and not _is_a_variable(name):
            raise ValueError("expected the name of an environment variable, never the key itself")
        return name

    @field_validator("api_key_file")
    @classmethod
    def _names_a_file(cls, path: str | None) -> str | None:
        if path is not None and (_LOOKS_LIKE_A_KEY.fullmatch(path) or not path):
            raise ValueError("expected a path such as ./key.txt, never the key itself")
        return path

    @model_validator(mode="after")
    def _one_key_source(self) -> Self:
        if self.api_key_env and self.api_key_file:
            raise ValueError("set api_key_env or api_key_file, not both")
        return self

    def refuse_keys_and_hosts(self, what: str, instead: str) -> None:
        """For a kind that makes no request of its own."""
        for key in ("api_key_env", "api_key_file", "download_hosts"):
            if getattr(self, key):
                raise ValueError(f"{what} takes no {key}; {instead}")

    def member_defaults(self) -> dict[str, Any]:
        """What its members' entries say where they leave a key out."""
        return {}

    def abilities(self, kind: MediaKind, member: Any) -> Abilities:
        """What a member can honour on a route of that kind. May raise `ValueError`."""
        raise NotImplementedError


class TokenPrice(Entry):
    """USD for a million tokens."""

    input: Dollars
    output: Dollars
    cached_input: Dollars | None = None
    # What a budget reserves for each input image.
    tokens_per_image: int = Field(default=6000, ge=0, le=1_000_000)

    @model_validator(mode="before")
    @classmethod
    def _has_its_keys(cls, table: object) -> object:
        if not isinstance(table, dict):
            raise ValueError("expected a table such as { input = 0.15, output = 0.60 }")
        if unknown := sorted(table.keys() - cls.model_fields.keys()):
            raise ValueError(unknown_name("key", unknown[0], cls.model_fields))
        if missing := sorted({"input", "output"} - table.keys()):
            raise ValueError(f"{missing[0]} is missing")
        return table


class MemberEntry(Entry):
    provider: str
    model: str = Field(min_length=1, max_length=300)
    tier: int = Field(default=0, ge=0)
    weight: float = Field(default=1, ge=0.000001, le=1_000_000)
    cost: Dollars | None = None
    cost_per_million_tokens: TokenPrice | None = None
    max_tokens: int | None = Field(default=None, ge=1, le=10_000_000)
    extra_body: dict[BodyField, JsonValue] = Field(default={})
    supports: list[str] = Field(default=[])
    lacks: list[str] = Field(default=[])
    requires: list[str] = Field(default=[])
    max_inputs: int | None = Field(default=None, ge=1, le=MAX_INPUTS)
    outputs_per_call: Count | None = None


class RouteEntry(Entry):
    kind: MediaKind
    members: list[dict[str, Any]] = Field(min_length=1, max_length=100)
    max_failover: int = Field(default=3, ge=0, le=100)
    max_n: int = Field(default=4, ge=1, le=16)
    overflow_after: Seconds | None = None
    deadline: Period = 24 * 3600
    queue_timeout: Period | None = None
    max_queued: Allowance | None = None
    retention: Retention | None = None
    allow_params: list[BodyField] = Field(default=[])
    template: str = "{prompt}"

    @field_validator("template")
    @classmethod
    def _keeps_the_prompt(cls, template: str) -> str:
        if "{prompt}" not in template:
            raise ValueError("must contain {prompt}")
        return template


class OwnerEntry(Entry):
    max_running: Allowance | None = None
    max_queued: Allowance | None = None
    daily_budget: Dollars | None = None


class WebhookEntry(Entry):
    url: str
    secret_env: str
    events: list[Ending] = Field(default=list(get_args(Ending)), min_length=1)
    routes: list[str] | None = Field(default=None, min_length=1)
    # A delivery's lease lasts a little longer, and is not renewed.
    timeout: Annotated[Period, Field(le=60)] = 15

    @field_validator("url")
    @classmethod
    def _plain_http_url(cls, url: str) -> str:
        check_url(url, "must hold no credentials; the receiver checks the signature instead")
        return url

    @field_validator("secret_env")
    @classmethod
    def _names_a_variable(cls, name: str) -> str:
        if name.startswith(PREFIX) or not _is_a_variable(name):
            raise ValueError(
                "expected the name of an environment variable, never the secret itself"
            )
        return name
