"""The state of the whole system: what `status` shows, and what `doctor` checks."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Literal

from orchestrator.client.backend import Backend
from orchestrator.db import fleet as fleet_queries
from orchestrator.db import reports
from orchestrator.db.binaries import OLDEST_MAJOR
from orchestrator.domain.errors import OrchestratorError, StorageError
from orchestrator.providers import secrets
from orchestrator.routing.fleet import Fleet
from orchestrator.routing.snapshot import Member
from orchestrator.routing.waiting import why_busy, why_down
from orchestrator.settings import Settings

LONG_TRANSACTION = 60


@dataclass(frozen=True)
class Finding:
    check: str
    result: Literal["ok", "warning", "failed"]
    detail: str


def status(backend: Backend) -> dict[str, list[Any]]:
    fleet = backend.run(fleet_queries.read())
    snapshots = backend.run(fleet_queries.snapshots(fleet.routes.values()))
    return {
        "routes": backend.run(reports.routes()),
        "members": [
            _member_state(member, route, fleet)
            for route, snapshot_id in sorted(fleet.routes.items())
            for member in snapshots[snapshot_id].members
        ],
        "breakers": backend.run(reports.breakers()),
        "workers": backend.run(reports.workers()),
    }


def _member_state(member: Member, route: str, fleet: Fleet) -> dict[str, Any]:
    outage = fleet.outage(member, route)
    detail = why_down(outage) if outage else why_busy(member, fleet)
    state = "down" if outage else "busy" if detail else "up"
    fields = member.model_dump(include={"provider", "model", "tier", "weight"})
    return {"route": route, **fields, "state": state, "detail": detail}


def diagnose() -> Iterator[Finding]:
    """Check the set-up from the ground up. It stops where later checks could only fail too."""
    try:
        backend = Backend(Settings.load())
    except OrchestratorError as error:
        yield Finding("settings", "failed", str(error))
        return
    checks: list[tuple[str, Callable[[Backend], Iterator[Finding]]]] = [
        ("database", _database),
        ("schema", _schema),
        ("store", _store),
        ("routes", _routes),
    ]
    for name, check in checks:
        try:
            yield from check(backend)
        except OrchestratorError as error:
            yield Finding(name, "failed", str(error))
            if name != "store":
                break
    backend.pool.close()


def _database(backend: Backend) -> Iterator[Finding]:
    server = backend.pool.run(reports.server())
    home = backend.settings.home
    described = f"PostgreSQL {server['version']}" + (f", embedded in {home}" if home else "")
    if server["version"] < OLDEST_MAJOR:
        yield Finding("database", "failed", f"{described}; {OLDEST_MAJOR} or later is needed")
    elif server["encoding"] != "UTF8":
        yield Finding("database", "failed", f"its encoding is {server['encoding']}, not UTF8")
    elif not server["durable"]:
        yield Finding("database", "warning", "fsync or synchronous_commit is off: jobs can be lost")
    else:
        yield Finding("database", "ok", described)
    oldest = server["oldest_transaction"]
    if oldest and oldest["seconds"] > LONG_TRANSACTION:
        who = f"process {oldest['pid']} ({oldest['application'] or 'unnamed'})"
        detail = f"{who} has had one open for {oldest['seconds']:.0f} s, which slows claims"
        yield Finding("transactions", "warning", detail)


def _schema(backend: Backend) -> Iterator[Finding]:
    backend.verify()
    yield Finding("schema", "ok", "up to date")


def _store(backend: Backend) -> Iterator[Finding]:
    key = backend.store.write_probe()
    try:
        if not backend.store.get(key):
            raise StorageError("an object came back empty")
    finally:
        backend.store.delete(key)
    yield Finding("store", "ok", f"{backend.settings.storage_url}: wrote, read and deleted")


def _routes(backend: Backend) -> Iterator[Finding]:
    fleet = backend.run(fleet_queries.read())
    if fleet.routes:
        yield Finding("routes", "ok", ", ".join(sorted(fleet.routes)))
    else:
        yield Finding(
            "routes", "failed", "there are none; load some with `orchestrator apply FILE`"
        )
    for name in sorted(fleet.providers):
        yield _provider(name, fleet)
    if workers := backend.run(reports.workers()):
        yield Finding("workers", "ok", f"{len(workers)} running")
    else:
        yield Finding("workers", "warning", "none is running; start one with `orchestrator worker`")


def _provider(name: str, fleet: Fleet) -> Finding:
    check, config = f"provider {name}", fleet.providers[name].config
    if not config["enabled"]:
        return Finding(check, "ok", "disabled")
    for breaker in fleet.breakers:
        if breaker.provider == name and breaker.probe_in is not None:
            return Finding(check, "warning", f"its breaker is open ({breaker.error})")
    try:
        key = secrets.read_key(config)
    except secrets.MissingKey as problem:
        if any(advert.live and name in advert.keys for advert in fleet.adverts):
            return Finding(check, "ok", "a worker has its key")
        return Finding(check, "failed", f"{problem}, and no running worker has the key")
    return Finding(check, "ok", "its key is set (not tried)" if key else "it needs no key")
