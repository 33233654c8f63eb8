"""Who is logged in, and whether a form really came from their own page."""

import hmac
import secrets
from collections import defaultdict
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Annotated
from urllib.parse import parse_qsl, urlencode

from fastapi import Depends, Request, Response

from orchestrator.client.access import digest
from orchestrator.client.asynchronous import AsyncClient
from orchestrator.client.backend import Backend
from orchestrator.db import logins
from orchestrator.domain.access import ApiKey
from orchestrator.server.bodies import capped
from orchestrator.server.callers import ask, client_of
from orchestrator.server.dashboard.pages import HOME, root_of
from orchestrator.server.errors import HttpError, invalid

COOKIE = "orchestrator_login"
LIFETIME, LINK_LIFETIME = timedelta(hours=12), timedelta(minutes=2)
SMALL_FORM = 16_000


class NotLoggedIn(Exception):
    pass


@dataclass(frozen=True)
class Visit:
    request: Request
    client: AsyncClient
    key: ApiKey
    csrf: str = field(repr=False)

    async def form(self, most: int = SMALL_FORM) -> dict[str, str]:
        """Every POST reads this before it acts."""
        fields = await read_form(self.request, most)
        if not hmac.compare_digest(fields["csrf"].encode(), self.csrf.encode()):
            raise HttpError(403, "forbidden", "the form is out of date; reload its page")
        return fields


async def _visit(request: Request) -> Visit:
    client, token = client_of(request), request.cookies.get(COOKIE)
    key = await ask(client, logins.find(_stored("cookie", token))) if token else None
    if not token or not key:
        raise NotLoggedIn
    visit = request.state.visit = Visit(request, client, key, _stored("csrf", token).hex())
    return visit


LoggedIn = Annotated[Visit, Depends(_visit)]


async def read_form(request: Request, most: int = SMALL_FORM) -> dict[str, str]:
    """A field that was not sent reads as empty."""
    if _is_from_elsewhere(request):
        raise HttpError(403, "forbidden", "the form was sent from another site")
    body = b"".join([chunk async for chunk in capped(request, most)])
    try:
        return defaultdict(str, parse_qsl(body.decode(), errors="strict", max_num_fields=20))
    except ValueError:
        raise invalid("the form", "cannot be read") from None


async def begin(request: Request, response: Response, key: ApiKey) -> None:
    await _forget(request)
    token = secrets.token_urlsafe(32)
    await ask(client_of(request), logins.create(_stored("cookie", token), key.id, LIFETIME))
    # The origin tells of a proxy that ends TLS, even where its own headers are not trusted.
    secure = request.url.scheme == "https" or request.headers.get("origin", "").startswith("https:")
    seconds = int(LIFETIME.total_seconds())
    response.set_cookie(
        COOKIE, token, seconds, path=root_of(request), secure=secure, httponly=True, samesite="lax"
    )


async def end(request: Request, response: Response) -> None:
    await _forget(request)
    response.delete_cookie(COOKIE, path=root_of(request))


def one_use_link(backend: Backend, key_id: str, then: str = "/") -> str:
    """A path of the service that logs in the first browser to open it."""
    token = secrets.token_urlsafe(32)
    backend.run(logins.create(_stored("link", token), key_id, LINK_LIFETIME))
    return f"{HOME}/enter?{urlencode({'token': token, 'next': then})}"


async def use_link(client: AsyncClient, token: str) -> ApiKey | None:
    return await ask(client, logins.end(_stored("link", token)))


async def _forget(request: Request) -> None:
    if token := request.cookies.get(COOKIE):
        await ask(client_of(request), logins.end(_stored("cookie", token)))


def _stored(purpose: str, token: str) -> bytes:
    """With its purpose, so that a token for one thing is of no use for another."""
    return digest(f"{purpose}:{token}")


def _is_from_elsewhere(request: Request) -> bool:
    # Browsers send the first only over HTTPS or to localhost. What sends neither is no browser.
    if site := request.headers.get("sec-fetch-site"):
        return site not in ("same-origin", "none")
    origin = request.headers.get("origin")
    return origin is not None and origin.partition("://")[2] != request.headers.get("host")
