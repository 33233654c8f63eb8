"""What a routes file says about any provider that is reached over HTTP."""

import re
from typing import Annotated, ClassVar
from urllib.parse import urlsplit

import httpx
from pydantic import Field, field_validator

from orchestrator.routing.entries import CREDENTIAL, ProviderEntry, check_url

HeaderName = Annotated[str, Field(pattern=r"^[A-Za-z0-9_-]+$")]
_NAME_THE_KEY = "must hold no credentials; name the key with api_key_env or api_key_file"


class HttpEntry(ProviderEntry):
    # Added to a base URL that ends in no version: vendors' own clients take it both ways.
    api_version: ClassVar[str] = ""
    # Matches the paths that the adapter adds, which people paste into the base URL.
    endpoints: ClassVar[str] = ""

    base_url: str
    auth_header: HeaderName | None = None
    headers: dict[HeaderName, Annotated[str, Field(pattern=r"^[ -~]*$")]] = Field(default={})

    @field_validator("base_url")
    @classmethod
    def _plain_http_url(cls, url: str) -> str:
        check_url(url, _NAME_THE_KEY)
        parts = urlsplit(url)
        if cls.endpoints and (endpoint := re.search(rf"/({cls.endpoints})(/.*)?$", parts.path)):
            raise ValueError(f"leave {endpoint[0]} out; it is added for each call")
        try:
            httpx.URL(url)
        except httpx.InvalidURL as error:
            raise ValueError(str(error)) from None
        if cls.api_version and not re.search(r"/v\d\w*/?$", parts.path):
            return parts._replace(path=f"{parts.path.rstrip('/')}/{cls.api_version}").geturl()
        return url

    @field_validator("headers")
    @classmethod
    def _no_credentials(cls, headers: dict[str, str]) -> dict[str, str]:
        if any(map(CREDENTIAL.search, headers)):
            raise ValueError(f"{_NAME_THE_KEY}, and its header with auth_header")
        return headers

    def is_at(self, *domains: str) -> bool:
        return f".{urlsplit(self.base_url).hostname}".endswith(tuple(f".{d}" for d in domains))

    def only_serves(self, served: str, kind: str) -> None:
        if kind != served:
            raise ValueError(f"the kind {self.kind!r} serves only {served} routes")
