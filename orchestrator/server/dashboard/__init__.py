"""The admins' dashboard: pages made on the server, under /dashboard."""

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.staticfiles import StaticFiles
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from orchestrator.domain.errors import OrchestratorError
from orchestrator.server.dashboard import fleet, jobs, login, overview, trial
from orchestrator.server.dashboard.pages import HOME, STATIC, redirect, render
from orchestrator.server.dashboard.sessions import NotLoggedIn
from orchestrator.server.errors import HttpError, translated


def install(app: FastAPI) -> None:
    pages = FastAPI(openapi_url=None, redirect_slashes=False)
    pages.state = app.state
    for part in (login, overview, jobs, fleet, trial):
        pages.include_router(part.router)
    pages.mount("/static", StaticFiles(directory=STATIC))
    pages.add_exception_handler(NotLoggedIn, login.ask_to_log_in)
    expected = (HttpError, RequestValidationError, HTTPException, ClientDisconnect)
    for kind in (*expected, OrchestratorError, Exception):
        pages.add_exception_handler(kind, _error_page)
    for path in ("/", HOME):
        app.add_route(path, _to_home, include_in_schema=False)
    app.mount(HOME, pages)


async def _to_home(request: Request) -> Response:
    return redirect(request, f"{HOME}/")


async def _error_page(request: Request, error: Exception) -> Response:
    problem = translated(error)
    page = render(request, "error", problem.status, message=problem.body.error.message)
    page.headers.update(problem.headers or {})
    return page
