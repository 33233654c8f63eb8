"""The state of the whole system, as `status` shows it."""

from typing import Any

from orchestrator.client.backend import Backend
from orchestrator.db import fleet as fleet_queries
from orchestrator.db import reports
from orchestrator.routing.fleet import Fleet
from orchestrator.routing.snapshot import Member
from orchestrator.routing.waiting import why_busy, why_down


def status(backend: Backend) -> dict[str, list[Any]]:
    fleet = backend.run(fleet_queries.read())
    snapshots = backend.run(fleet_queries.snapshots(fleet.routes.values()))
    workers, processes = workers_and_processes(backend)
    return {
        "routes": backend.run(reports.routes()),
        "members": [
            _member_state(member, route, fleet)
            for route, snapshot_id in sorted(fleet.routes.items())
            for member in snapshots[snapshot_id].members
        ],
        "breakers": backend.run(reports.breakers()),
        "workers": workers,
        "processes": processes,
    }


def workers_and_processes(backend: Backend) -> tuple[list[Any], list[Any]]:
    workers = backend.run(reports.workers())
    processes = [
        {"worker": worker["name"], "provider": provider, **process}
        for worker in workers
        for provider, its_processes in worker.pop("processes").items()
        for process in its_processes
    ]
    return workers, processes


def _member_state(member: Member, route: str, fleet: Fleet) -> dict[str, Any]:
    outage = fleet.outage(member, route)
    detail = why_down(outage) if outage else why_busy(member, fleet)
    state = "down" if outage else "busy" if detail else "up"
    fields = member.model_dump(include={"provider", "model", "tier", "weight"})
    return {"route": route, **fields, "state": state, "detail": detail}
