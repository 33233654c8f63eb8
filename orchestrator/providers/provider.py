"""A provider as one worker calls it: an adapter, plus what every adapter needs done after it."""

import asyncio
import json
from collections.abc import Mapping
from typing import Any

import httpx

from orchestrator.domain.errors import ConfigError
from orchestrator.domain.failure import Failure
from orchestrator.providers import secrets
from orchestrator.providers.adapter import Answer, Call
from orchestrator.providers.download import download, host_and_port
from orchestrator.providers.http import Http
from orchestrator.providers.kinds import ADAPTERS

_MAX_MESSAGE = 500
_MAX_USAGE = 4000


class Provider:
    def __init__(self, config: Mapping[str, Any], secret: str | None, http: Http) -> None:
        if config["kind"] not in ADAPTERS:
            raise ConfigError(f"this version has no provider kind {config['kind']!r}")
        adapter_type = ADAPTERS[config["kind"]]
        self._entry = adapter_type.entry_type.model_validate(config)
        self._adapter = adapter_type(self._entry, secret, http)
        self._secret = secret
        self._http = http
        self._trusted = {*self._entry.download_hosts, host_and_port(httpx.URL(config["base_url"]))}

    async def generate(self, call: Call) -> Answer:
        """Make the call once. Nothing that comes back holds the key, or a link still to fetch."""
        try:
            answer = await self._adapter.generate(call)
            await self._fetch_links(answer)
        except Failure as failure:
            failure.message = self.one_line(failure.message)
            failure.request_id = failure.request_id and self.one_line(failure.request_id)
            raise
        answer.texts = [self._clean(text, is_output=True) for text in answer.texts]
        answer.warnings = [self.one_line(warning) for warning in answer.warnings]
        answer.request_id = answer.request_id and self.one_line(answer.request_id)
        answer.usage = self._usage(answer.usage)
        return answer

    def one_line(self, text: str) -> str:
        # Redacted before it is cut, or the cut could leave a part of the key.
        line = " ".join(self._clean(text).split())
        return line if len(line) <= _MAX_MESSAGE else line[: _MAX_MESSAGE - 1] + "…"

    async def _fetch_links(self, answer: Answer) -> None:
        if not any(isinstance(image, str) for image in answer.images):
            return
        results = await asyncio.gather(*map(self._fetch, answer.images))
        failures = [result for result in results if isinstance(result, Failure)]
        answer.images = [result for result in results if isinstance(result, bytes)]
        if not answer.images:
            failures[0].request_id = answer.request_id
            raise failures[0]
        answer.warnings += [failure.message for failure in failures]

    async def _fetch(self, image: bytes | str) -> bytes | Failure:
        if isinstance(image, bytes):
            return image
        try:
            return await download(self._http, image, self._trusted, self._entry.timeout)
        except Failure as failure:
            return failure

    def _clean(self, text: str, *, is_output: bool = False) -> str:
        # PostgreSQL stores neither NUL nor half of a surrogate pair.
        storable = text.replace("\0", "").encode(errors="replace").decode()
        return secrets.redact(storable, self._secret, is_output=is_output)

    def _usage(self, usage: dict[str, Any] | None) -> dict[str, Any] | None:
        """The provider's own figures, unless they hold anything that could not be stored."""
        try:
            text = json.dumps(usage, allow_nan=False, ensure_ascii=False)
        except (ValueError, RecursionError):
            return None
        odd = len(text) > _MAX_USAGE or text.count("{") + text.count("[") > 32 or "\\u0000" in text
        return None if odd or self._clean(text, is_output=True) != text else usage
