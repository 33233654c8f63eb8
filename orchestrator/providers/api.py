"""Requests to a provider's own host, and the failures that its errors stand for."""

import json
from collections.abc import Mapping, Sequence
from functools import lru_cache, partial
from typing import Any, TypedDict, Unpack
from urllib.parse import quote

import httpx
from pydantic_core import to_json

from orchestrator import tracing
from orchestrator.domain.failure import Code, Failure
from orchestrator.domain.request import MAX_IMAGE_BYTES, MAX_TEXT_BYTES
from orchestrator.providers.adapter import Adapter
from orchestrator.providers.call import Call, InputImage
from orchestrator.providers.entries import HttpEntry
from orchestrator.providers.http import (
    GATEWAY_TIMEOUTS,
    HEADERS,
    OnEvent,
    Reply,
    Request,
    code_for_status,
)

# A stream wraps each token in a few hundred bytes.
MAX_STREAM_BYTES = 64_000_000
# For a poll, a cancel or a look-up. A stalled one is better asked again.
ASK_TIMEOUT = 30.0
_REQUEST_IDS = ("x-request-id", "request-id", "apim-request-id")
_MESSAGE_PATHS = (("error", "message"), ("detail",), ("errors",), ("message",), ("error",))


class Content(TypedDict, total=False):
    """A request's headers and body. `form` and `files` are sent together, as multipart."""

    headers: Mapping[str, str]
    json: Any
    form: Mapping[str, Any]
    files: Sequence[tuple[str, str, InputImage]]  # The part's name, a file name's stem, the image.


class Refusal(Failure):
    """A failure that came as an HTTP error."""

    reply: Reply


class HttpAdapter(Adapter):
    entry: HttpEntry

    def credentials(self, key: str) -> dict[str, str]:
        return {"Authorization": f"Bearer {key}"}

    def classify(self, status: int, body: Any) -> Code | None:
        """The code that a marker in an error's JSON stands for. Without one, the status decides."""
        return None

    def named_wait(self, body: Any) -> float | None:
        """The seconds that an error's JSON asks us to wait."""
        return None

    def explain(self, body: Any) -> str | None:
        """What an error's JSON says, for a person."""
        said = next(filter(None, (at(body, *path) for path in _MESSAGE_PATHS)), None)
        if isinstance(said, list):
            return "; ".join(map(_one_problem, said))
        return str(said) if said else None

    async def buy(
        self, call: Call, path: str, on_event: OnEvent | None = None, **content: Unpack[Content]
    ) -> Reply:
        """POST the one request that may be billed. Raises `Failure` for any status but 2xx.

        If the answer is a stream, `on_event` gets each event until it returns True.
        """
        request = self._request("POST", self.url(path, call.member.model), content)
        limit = MAX_STREAM_BYTES * call.n if on_event else answer_limit(call)
        call.receipt.may_be_sent = True
        on_head = partial(_note_request_id, call)
        reply = await self.http.send(request, self.entry.timeout, limit, on_head, on_event)
        if not reply.ok:
            raise self.refusal(reply)
        return reply

    async def ask(
        self,
        path: str | httpx.URL,
        method: str = "GET",
        *,
        max_bytes: int = MAX_TEXT_BYTES,
        **content: Unpack[Content],
    ) -> Reply:
        """Make a request that buys nothing. Raises `Failure` for any status but 2xx."""
        url = self.url(path) if isinstance(path, str) else path
        is_large = max_bytes > MAX_TEXT_BYTES or "files" in content
        timeout = self.entry.timeout if is_large else min(self.entry.timeout, ASK_TIMEOUT)
        try:
            reply = await self.http.send(self._request(method, url, content), timeout, max_bytes)
            if not reply.ok:
                raise self.refusal(reply)
        except Failure as failure:
            failure.billed, failure.lost = "no", False
            raise
        return reply

    async def ask_json(
        self,
        path: str | httpx.URL,
        method: str = "GET",
        *,
        max_bytes: int = MAX_TEXT_BYTES,
        **content: Unpack[Content],
    ) -> dict[str, Any]:
        """`ask`, for an answer that is a JSON object."""
        body = (await self.ask(path, method, max_bytes=max_bytes, **content)).json()
        if not isinstance(body, dict):
            raise Failure("bad_output", "the answer is not JSON; check the provider's base_url")
        return body

    async def tell(self, path: str | httpx.URL, method: str, **content: Unpack[Content]) -> None:
        """`ask`, for an order that must arrive. A gateway's page may come with a 200 too."""
        reply = await self.ask(path, method, **content)
        if reply.body.strip() and reply.json() is None:
            raise Failure("bad_output", "the answer is not JSON; check the provider's base_url")

    def refusal(self, reply: Reply) -> Refusal:
        body = reply.json()
        if isinstance(body, list) and body:  # As Google's streaming endpoints wrap it.
            body = body[0]
        said = self.explain(body) or reply.body.decode(errors="replace")
        if 300 <= reply.status < 400:
            said = "redirects are not followed; correct the provider's base_url"
        refusal = Refusal(
            self.classify(reply.status, body) or code_for_status(reply.status),
            f"HTTP {reply.status}: {said}" if said.strip() else f"HTTP {reply.status}",
            lost=reply.status in GATEWAY_TIMEOUTS,
            wait=reply.named_wait() or self.named_wait(body),
        )
        refusal.reply = reply
        return refusal

    def error_inside(self, status: object, body: Any) -> Failure:
        """For an error inside a 200, which may come after work. `status` is the one it names."""
        status = status if isinstance(status, int) else 502
        failure = self.refusal(Reply(status, {}, json.dumps(body).encode()))
        if failure.code in ("unavailable", "content_policy"):
            failure.billed = "maybe"
        return failure

    def url(self, path: str, model: str = "") -> httpx.URL:
        return _joined(self.entry.base_url, path, model)

    def own_url(self, link: object, *domains: str) -> httpx.URL | None:
        """A link that the provider returned, if the key may be sent there.

        That is the base URL's origin; or HTTPS in one of `domains`, if the base URL is in it too.
        """
        try:
            url, base = httpx.URL(str(link)), self.url("")
        except httpx.InvalidURL:
            return None
        same = (url.scheme, url.netloc) == (base.scheme, base.netloc)
        related = any(url.host.endswith(f".{d}") and self.entry.is_at(d) for d in domains)
        return url if not url.userinfo and (same or (related and url.scheme == "https")) else None

    def _request(self, method: str, url: httpx.URL, content: Content) -> Request:
        given = {**content.get("headers", {}), **self.entry.headers}
        headers = HEADERS | {name.lower(): value for name, value in given.items()}
        if traceparent := tracing.of_attempt.get():
            headers["traceparent"] = traceparent
        if self.secret and self.entry.auth_header:
            headers[self.entry.auth_header.lower()] = self.secret
        elif self.secret:
            headers |= {n.lower(): value for n, value in self.credentials(self.secret).items()}
        if "json" in content:
            headers["content-type"] = "application/json"
            return Request(method, url, headers, to_json(content["json"]))
        form = httpx.Request(method, url, headers=headers, files=_parts(content) or None)
        return Request(method, url, form.headers, form.read())


def at(value: Any, *path: str) -> Any:
    """What nested JSON objects hold at a path, or None."""
    for name in path:
        value = value.get(name) if isinstance(value, dict) else None
    return value


def merged(base: Mapping[str, Any], over: Mapping[str, Any]) -> dict[str, Any]:
    """`base` with `over` on top. Objects that both have are merged too."""
    result = dict(base)
    for name, value in over.items():
        nested = isinstance(value, dict) and isinstance(result.get(name), dict)
        result[name] = merged(result[name], value) if nested else value
    return result


def credit_left(credits: float) -> str:
    """What a check says of a balance."""
    if credits <= 0:
        raise Failure("quota", "its key works, but no credit is left")
    return f"its key works, and {credits:,.0f} credits are left"


def answer_limit(call: Call) -> int:
    return MAX_TEXT_BYTES + (MAX_IMAGE_BYTES * 4 // 3 * call.n if call.kind == "image" else 0)


@lru_cache(maxsize=4096)
def _joined(base_url: str, path: str, model: str) -> httpx.URL:
    # Azure's older URLs have the deployment in the path, and the API version in the query.
    base, _, query = base_url.replace("{model}", quote(model, safe="")).partition("?")
    if query:
        path += f"{'&' if '?' in path else '?'}{query}"
    return httpx.URL(f"{base.rstrip('/')}/{path}")


def _parts(content: Content) -> list[tuple[str, Any]]:
    # As parts with no file name, or httpx would send a form with no file as URL-encoded.
    fields = [
        (name, (None, value.encode() if isinstance(value, str) else to_json(value)))
        for name, value in content.get("form", {}).items()
    ]
    return fields + [
        (name, (f"{stem}.{image.extension}", image.data, image.mime_type))
        for name, stem, image in content.get("files", ())
    ]


def _note_request_id(call: Call, headers: Mapping[str, str]) -> None:
    call.receipt.request_id = next(filter(None, map(headers.get, _REQUEST_IDS)), None)


def _one_problem(item: Any) -> str:
    """One of a list of problems, which are texts or FastAPI's objects."""
    if not at(item, "msg"):
        return str(item)
    place = item.get("loc")
    return f"{place[-1]}: {item['msg']}" if isinstance(place, list) and place else str(item["msg"])
