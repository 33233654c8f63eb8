"""Commands that run the system, and look at it as a whole."""

import logging
from enum import StrEnum
from typing import Annotated, Any

import typer

from orchestrator.cli.output import AsJson, print_json, print_table, time_since
from orchestrator.cli.webhooks import print_webhooks
from orchestrator.domain.errors import ConfigError
from orchestrator.worker.options import DEFAULT_CONCURRENCY, DEFAULT_LEASE, DEFAULT_METRICS_HOST

Local = Annotated[
    list[str] | None,
    typer.Option(metavar="PROVIDER", help="Load this local provider's model here. Repeatable."),
]


class Level(StrEnum):
    INFO = "info"
    WARNING = "warning"
    ERROR = "error"


def worker(
    concurrency: Annotated[
        int | None,
        typer.Option(
            help="Jobs in flight.", show_default=f"{DEFAULT_CONCURRENCY}, local models apart"
        ),
    ] = None,
    lease: Annotated[
        float, typer.Option(help="Seconds until a dead worker's job is taken over.")
    ] = DEFAULT_LEASE,
    grace: Annotated[
        float | None,
        typer.Option(help="Seconds that SIGTERM waits for calls.", show_default="until they end"),
    ] = None,
    route: Annotated[
        list[str] | None, typer.Option(help="Serve only this route. Repeatable.")
    ] = None,
    processes: Annotated[
        int, typer.Option(min=1, max=256, help="Workers to run, each with all of these options.")
    ] = 1,
    local: Local = None,
    drain: Annotated[bool, typer.Option("--drain", help="Exit when no job is left.")] = False,
    metrics_port: Annotated[
        int | None, typer.Option(help="Serve /metrics, /healthz and /readyz on this port.")
    ] = None,
    metrics_host: Annotated[
        str, typer.Option(help="0.0.0.0 opens that port to other machines.")
    ] = DEFAULT_METRICS_HOST,
    log_level: Annotated[Level, typer.Option(case_sensitive=False)] = Level.INFO,
) -> None:
    """Claim and run jobs until SIGTERM."""
    from orchestrator.cli.supervisor import Plan, Supervisor

    if local and processes > 1:
        raise ConfigError(
            "each process would load the model; set the provider's `processes` instead"
        )
    options = {
        "concurrency": concurrency,
        "lease": lease,
        "grace": grace,
        "routes": route,
        "local": local,
        "metrics_port": metrics_port,
        "metrics_host": metrics_host,
    }
    plan = Plan(options, drain, logging.getLevelNamesMapping()[log_level.name])
    if processes == 1:
        plan.worker().run(drain=drain)
    else:
        Supervisor(plan).run(processes)


def status(as_json: AsJson = False) -> None:
    """Show the queues, the state of each member, the workers, their models and peers."""
    from orchestrator.client import reports
    from orchestrator.client.backend import Backend
    from orchestrator.settings import Settings

    report = reports.status(Backend(Settings.load()))
    if as_json:
        print_json(report)
        return
    print_table(
        ("route", "queued", "running", "oldest", "succeeded (1 h)", "failed (1 h)"),
        map(_route_row, report["routes"]),
    )
    print()
    print_table(("route", "member", "tier", "weight", "state"), map(_member_row, report["members"]))
    print()
    if report["budgets"]:
        headings = ("provider", "daily budget", "spent today", "reserved")
        print_table(headings, [list(budget.values()) for budget in report["budgets"]])
        print()
    if report["workers"]:
        print_table(
            ("worker", "running", "routes", "providers"), map(_worker_row, report["workers"])
        )
    else:
        print("No worker is running.")
    if report["processes"]:
        print()
        print_table(
            ("worker", "provider", "pid", "device", "served", "mean batch", "queue", "state"),
            map(_process_row, report["processes"]),
        )
    if report["peers"]:
        print()
        print_table(
            ("peer", "provider", "key", "model", "device", "running", "served", "state"),
            map(_peer_row, report["peers"]),
        )
    if report["webhooks"]:
        print()
        print_webhooks(report["webhooks"])


def _route_row(route: dict[str, Any]) -> list[object]:
    oldest = route["oldest_queued_at"]
    age = oldest and time_since(oldest)
    finished = route["succeeded_last_hour"], route["failed_last_hour"]
    return [route["route"], route["queued"], route["running"], age, *finished]


def _member_row(member: dict[str, Any]) -> list[object]:
    state = ": ".join(filter(None, (member["state"], member["detail"])))
    name = f"{member['provider']}/{member['model']}"
    return [member["route"], name, member["tier"], f"{member['weight']:g}", state]


def _worker_row(worker: dict[str, Any]) -> list[object]:
    load = f"{worker['running']} of {worker['concurrency']}"
    routes = ", ".join(worker["routes"] or ["all"])
    return [worker["name"], load, routes, ", ".join(worker["providers"]) or None]


def _process_row(process: dict[str, Any]) -> list[object]:
    names = ("worker", "provider", "pid", "device", "served", "mean_batch", "queue_depth")
    state = ": ".join(filter(None, (process["state"], process["error"])))
    return [*(process[name] for name in names), state]


def _peer_row(peer: dict[str, Any]) -> list[object]:
    said = (peer[name] for name in ("name", "provider", "key_id", "model", "device"))
    state = ": ".join(filter(None, (peer["state"], peer["error"])))
    return [*said, f"{peer['running']} of {peer['slots']}", peer["served"], state]
