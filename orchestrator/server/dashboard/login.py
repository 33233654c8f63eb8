"""Logging in and out."""

import re
from urllib.parse import urlencode

from fastapi import APIRouter, Request, Response

from orchestrator.domain.access import ApiKey
from orchestrator.server.callers import client_of, find_key
from orchestrator.server.dashboard import sessions
from orchestrator.server.dashboard.pages import redirect, render
from orchestrator.server.dashboard.sessions import LoggedIn

_OWN_PAGE = re.compile(r"/([\w-]+(/[\w-]+)*)?(\?[\w%&=+.~*-]*)?", re.ASCII)

router = APIRouter()


async def ask_to_log_in(request: Request, error: Exception) -> Response:
    path = request.scope["path"].removeprefix(request.scope.get("root_path", ""))
    wanted = path + (f"?{request.url.query}" if request.url.query else "")
    if request.method != "GET" or wanted == "/":
        return redirect(request, "/login")
    return redirect(request, f"/login?{urlencode({'next': wanted})}")


@router.get("/login")
async def login_page(request: Request, next: str = "") -> Response:
    return render(request, "login", next=next, problem=None)


@router.post("/login")
async def log_in(request: Request) -> Response:
    form = await sessions.read_form(request)
    key = await find_key(client_of(request), form["key"].strip())
    if key and key.role == "admin":
        return await _let_in(request, key, form["next"])
    problem = "That is not an admin's key." if key else "That key is not known, or was revoked."
    return render(request, "login", 403, next=form["next"], problem=problem)


@router.get("/enter")
async def enter_by_link(request: Request, token: str = "", next: str = "") -> Response:
    if key := await sessions.use_link(client_of(request), token):
        return await _let_in(request, key, next)
    return render(request, "login", 403, next=next, problem="That link is used up, or too old.")


@router.post("/logout")
async def log_out(visit: LoggedIn) -> Response:
    await visit.form()
    response = redirect(visit.request, "/login")
    await sessions.end(visit.request, response)
    return response


async def _let_in(request: Request, key: ApiKey, wanted: str) -> Response:
    response = redirect(request, wanted if _OWN_PAGE.fullmatch(wanted) else "/")
    await sessions.begin(request, response, key)
    return response
