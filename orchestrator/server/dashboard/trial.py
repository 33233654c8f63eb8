"""The box in which to try a prompt."""

import json
import secrets
from collections import defaultdict

from fastapi import APIRouter, Response

from orchestrator.client.access import digest
from orchestrator.db import fleet
from orchestrator.domain.errors import Refused
from orchestrator.server.callers import ask
from orchestrator.server.dashboard.pages import redirect, render
from orchestrator.server.dashboard.sessions import LoggedIn, Visit
from orchestrator.server.errors import invalid, translated

OWNER = "dashboard"
# The longest prompt, with every character percent-encoded from four bytes.
MAX_FORM = 12_100_000

router = APIRouter(prefix="/try")


@router.get("")
async def trial_page(visit: LoggedIn, route: str = "") -> Response:
    return await _page(visit, defaultdict(str, route=route, once=secrets.token_hex(16)))


@router.post("")
async def try_prompt(visit: LoggedIn) -> Response:
    form = await visit.form(MAX_FORM)
    if not form["once"]:
        raise invalid("the form", "has no idempotency key; reload its page")
    prompt = form["prompt"].replace("\r\n", "\n")
    # The same form gives the same job. One that was edited after going back gives another.
    key = digest(json.dumps([form["once"], form["route"], form["size"], prompt])).hex()[:32]
    try:
        job = await visit.client.enqueue(
            prompt,
            route=form["route"] or None,
            owner=form["owner"].strip() or OWNER,
            size=form["size"].strip() or None,
            key=f"dashboard:{key}",
        )
    except Refused as refusal:
        return await _page(visit, form, translated(refusal).status, str(refusal))
    return redirect(visit.request, f"/jobs/{job.id}")


async def _page(visit: Visit, form: dict[str, str], code: int = 200, problem: str = "") -> Response:
    routes = await ask(visit.client, fleet.open_routes())
    return render(
        visit.request, "try", code, routes=routes, form=form, problem=problem, owner=OWNER
    )
