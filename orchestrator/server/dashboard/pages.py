"""Turns a template into a response."""

import hashlib
import json
from datetime import UTC, datetime
from decimal import Decimal
from http.client import responses
from pathlib import Path
from typing import Any
from urllib.parse import quote, urlencode

import jinja2
from fastapi import Request, Response
from fastapi.responses import HTMLResponse, RedirectResponse

from orchestrator.domain import clock, costs, words

HOME = "/dashboard"
STATIC = Path(__file__).with_name("static")
HEADERS = {
    "content-security-policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
        "connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "x-frame-options": "DENY",
    "x-content-type-options": "nosniff",
    "referrer-policy": "same-origin",
    "cache-control": "no-store",
}


def root_of(request: Request) -> str:
    """The dashboard's path, with any prefix at which the service is mounted."""
    return quote(request.scope.get("root_path", ""))


def render(request: Request, name: str, code: int = 200, /, **context: Any) -> Response:
    def url(path: str, **query: object) -> str:
        given = urlencode({name: value for name, value in query.items() if value})
        return root_of(request) + path + (given and f"?{given}")

    visit = getattr(request.state, "visit", None)
    page = _templates.get_template(f"{name}.html").render(
        context, url=url, visit=visit, code=code, page=name
    )
    return HTMLResponse(page, code, HEADERS)


def redirect(request: Request, path: str) -> Response:
    return RedirectResponse(root_of(request) + path, 303, HEADERS)


def money(amount: Decimal | float | str) -> str:
    """To the cent, unless that would show something as nothing."""
    exact = Decimal(str(amount))
    return costs.dollars(Decimal(f"{exact:.2g}")) if 0 < exact < 0.1 else f"${exact:,.2f}"


def _age(moment: datetime | str) -> str:
    then = datetime.fromisoformat(moment) if isinstance(moment, str) else moment
    seconds = max((clock.now() - then).total_seconds(), 0)
    return f"{seconds:.0f} s" if seconds < 120 else words.duration(seconds)


_templates = jinja2.Environment(
    loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_templates.filters |= {
    "age": _age,
    "attempt_cost": costs.describe_attempt,
    "counted": words.counted,
    "duration": words.duration,
    "money": money,
    "number": "{:,}".format,
    "plain": lambda v: v if isinstance(v, str) else json.dumps(v, ensure_ascii=False),
    "utc": lambda moment: f"{moment.astimezone(UTC):%Y-%m-%d %H:%M:%S} UTC",
}
_templates.globals |= {
    "phrases": responses,
    # In the links to static files, so that no browser keeps an old one after an upgrade.
    "edition": hashlib.sha256(
        b"".join(file.read_bytes() for file in sorted(STATIC.iterdir()))
    ).hexdigest()[:8],
}
