"""The pages of providers and of workers."""

from typing import Any, Literal

from fastapi import APIRouter, Response

from orchestrator.client import reports
from orchestrator.db import fleet
from orchestrator.db import reports as report_queries
from orchestrator.domain import clock
from orchestrator.domain.accounts import Usage
from orchestrator.domain.errors import ConfigError
from orchestrator.routing.fleet import LiveProvider
from orchestrator.server.callers import ask
from orchestrator.server.dashboard.pages import redirect, render
from orchestrator.server.dashboard.sessions import LoggedIn
from orchestrator.server.errors import HttpError

router = APIRouter()


@router.get("/providers")
async def list_providers(visit: LoggedIn) -> Response:
    status = await visit.client._with_backend(reports.status)
    live = (await ask(visit.client, fleet.read())).providers
    today = await visit.client.usage(by=["provider"], since=clock.now().date())
    usage = {line.provider: line for line in today}
    providers = [
        _described(name, live[name], status) | {"today": usage.get(name, Usage())}
        for name in sorted(live)
    ]
    return render(visit.request, "providers", providers=providers)


@router.post("/providers/{action}")
async def act_on_provider(
    visit: LoggedIn, action: Literal["disable", "enable", "reset"]
) -> Response:
    name, client = (await visit.form())["provider"], visit.client
    switches = {
        "disable": client.disable_provider,
        "enable": client.enable_provider,
        "reset": client.reset_provider,
    }
    try:
        await switches[action](name)
    except ConfigError as error:
        raise HttpError(409, "conflict", str(error)) from None
    return redirect(visit.request, "/providers")


@router.get("/workers")
async def list_workers(visit: LoggedIn) -> Response:
    workers, processes = await visit.client._with_backend(reports.workers_and_processes)
    peers = await ask(visit.client, report_queries.peers())
    return render(visit.request, "workers", workers=workers, processes=processes, peers=peers)


def _described(name: str, provider: LiveProvider, status: dict[str, list[Any]]) -> dict[str, Any]:
    members, breakers, budgets = (
        [row for row in status[part] if row["provider"] == name]
        for part in ("members", "breakers", "budgets")
    )
    return {
        "name": name,
        "kind": provider.config["kind"],
        "state": _state({member["state"] for member in members}, provider),
        "disabled": provider.disabled,
        "off_in_file": not provider.config["enabled"],
        "members": members,
        "tripped": [breaker for breaker in breakers if breaker["state"] != "closed"],
        "budget": budgets[0] if budgets else None,
    }


def _state(of_members: set[str], provider: LiveProvider) -> str:
    if not provider.enabled:
        return "disabled"
    if "down" in of_members:
        return "down" if len(of_members) == 1 else "degraded"
    return "busy" if "busy" in of_members else "up" if of_members else "unused"
