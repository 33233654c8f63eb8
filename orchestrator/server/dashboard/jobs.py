"""The gallery, a job's page, and what can be done to a job."""

from typing import Literal

from fastapi import APIRouter, Response
from fastapi.responses import PlainTextResponse

from orchestrator.client.asynchronous import AsyncClient
from orchestrator.db import fleet, gallery
from orchestrator.domain import costs
from orchestrator.domain.errors import InvalidRequest, unknown_name
from orchestrator.domain.generation import Status
from orchestrator.domain.ids import checked_id, checked_owner, not_found
from orchestrator.domain.words import in_line
from orchestrator.server.callers import ask
from orchestrator.server.dashboard.pages import HEADERS, redirect, render
from orchestrator.server.dashboard.sessions import LoggedIn
from orchestrator.server.outputs import output_response

PAGE = 48

router = APIRouter(prefix="/jobs")


@router.get("")
async def list_jobs(
    visit: LoggedIn,
    status: Literal[Status, ""] = "",
    route: str = "",
    owner: str = "",
    before: str = "",
) -> Response:
    routes = await known_routes(visit.client, route)
    wanted = gallery.Filter(
        status or None,
        route or None,
        checked_owner(owner) if owner else None,
        checked_id(before) if before else None,
    )
    cards = await find_cards(visit.client, wanted, PAGE + 1)
    older = cards[PAGE - 1].id if cards[PAGE:] else None
    return render(
        visit.request, "jobs", cards=cards[:PAGE], older=older, wanted=wanted, routes=routes
    )


@router.get("/find")
async def find_job(visit: LoggedIn, id: str = "") -> Response:
    return redirect(visit.request, f"/jobs/{checked_id(id)}")


@router.get("/{job_id}")
async def show_job(visit: LoggedIn, job_id: str) -> Response:
    job = await visit.client.get(job_id)
    waiting = await visit.client.waiting_for(job.id) if job.status == "queued" else None
    if waiting:
        waiting += in_line(await visit.client.place_in_line(job.id))
    cost = costs.describe_total(costs.total_of(job.attempts))
    return render(visit.request, "job", job=job, waiting=waiting, cost=cost)


@router.get("/{job_id}/prompt")
async def show_prompt(visit: LoggedIn, job_id: str) -> Response:
    return PlainTextResponse((await visit.client.get(job_id)).prompt, headers=HEADERS)


@router.get("/{job_id}/outputs/{index}")
async def show_output(
    visit: LoggedIn, job_id: str, index: int, thumbnail: bool = False
) -> Response:
    found = await ask(visit.client, gallery.outputs_only(checked_id(job_id)))
    if not found:
        raise not_found(job_id)
    return await output_response(visit.client, found[0], index, thumbnail=thumbnail)


@router.post("/{job_id}/{action}")
async def act_on_job(visit: LoggedIn, job_id: str, action: Literal["cancel", "retry"]) -> Response:
    await visit.form()
    job = await (visit.client.cancel if action == "cancel" else visit.client.retry)(job_id)
    return redirect(visit.request, f"/jobs/{job.id}")


async def find_cards(client: AsyncClient, wanted: gallery.Filter, limit: int) -> list[gallery.Card]:
    lanes = await ask(client, gallery.lanes_of(wanted.route)) if wanted.route else []
    return await ask(client, gallery.cards(wanted, lanes, limit))


async def known_routes(client: AsyncClient, chosen: str) -> list[str]:
    """A misspelt name must not read as a route without jobs."""
    names = sorted(await ask(client, fleet.route_names()))
    if chosen and chosen not in names:
        raise InvalidRequest(unknown_name("route", chosen[:100], names))
    return names
