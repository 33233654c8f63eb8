"""The state of the whole system, as `status` shows it."""

from typing import Any

from orchestrator.client.backend import Backend
from orchestrator.db import fleet as fleet_queries
from orchestrator.db import reports
from orchestrator.db import webhooks as webhook_queries
from orchestrator.db.pool import Pool
from orchestrator.routing.fleet import Fleet, Outage
from orchestrator.routing.snapshot import Member
from orchestrator.routing.waiting import why_busy, why_down


def status(backend: Backend) -> dict[str, list[Any]]:
    workers, processes = workers_and_processes(backend)
    budgets = {budget.provider: budget for budget in backend.run(reports.budgets())}
    return {
        "routes": backend.run(reports.routes()),
        "members": members(backend.pool, budgets),
        "breakers": backend.run(reports.breakers()),
        "budgets": [budget.model_dump(mode="json") for budget in budgets.values()],
        "workers": workers,
        "processes": processes,
        "peers": backend.run(reports.peers()),
        "webhooks": webhooks(backend),
    }


def members(pool: Pool, budgets: dict[str, reports.Budget]) -> list[dict[str, Any]]:
    fleet = pool.run(fleet_queries.read())
    snapshots = pool.run(fleet_queries.snapshots(fleet.routes.values()))
    return [
        _member_state(member, route, fleet, budgets.get(member.provider))
        for route, snapshot_id in sorted(fleet.routes.items())
        for member in snapshots[snapshot_id].members
    ]


def webhooks(backend: Backend) -> list[dict[str, Any]]:
    return [state.model_dump(mode="json") for state in backend.run(webhook_queries.states())]


def workers_and_processes(backend: Backend) -> tuple[list[Any], list[Any]]:
    workers = backend.run(reports.workers())
    processes = [
        {"worker": worker["name"], "provider": provider, **process}
        for worker in workers
        for provider, its_processes in worker.pop("processes").items()
        for process in its_processes
    ]
    return workers, processes


def _member_state(
    member: Member, route: str, fleet: Fleet, budget: reports.Budget | None
) -> dict[str, Any]:
    outage = fleet.outage(member, route)
    if budget and not outage and _is_spent(member, budget):
        outage = Outage("its daily_budget is spent until midnight UTC")
    detail = why_down(outage) if outage else why_busy(member, fleet)
    state = "down" if outage else "busy" if detail else "up"
    fields = member.model_dump(include={"provider", "model", "tier", "weight"})
    return {"route": route, **fields, "state": state, "detail": detail}


def _is_spent(member: Member, budget: reports.Budget) -> bool:
    """Whether not even its cheapest call fits."""
    left, tokens = budget.daily_budget - budget.spent_today, member.cost_per_million_tokens
    return left < member.cost if member.cost else left <= 0 and tokens is not None
