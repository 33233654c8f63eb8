"""What `doctor` checks."""

import asyncio
import os
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass
from typing import Literal
from uuid import uuid4

from orchestrator.client.backend import Backend
from orchestrator.client.reports import workers_and_processes
from orchestrator.db import fleet as fleet_queries
from orchestrator.db import reports, restore, webhooks
from orchestrator.db.binaries import OLDEST_MAJOR
from orchestrator.db.blocking_link import BlockingLink
from orchestrator.domain import clock
from orchestrator.domain.errors import ConfigError, OrchestratorError, StorageError
from orchestrator.providers import Failure, Unchecked, secrets
from orchestrator.providers.http import Http
from orchestrator.providers.provider import Provider
from orchestrator.routing import signing
from orchestrator.routing.fleet import LOCAL, REMOTE, Fleet, unserved
from orchestrator.routing.snapshot import Member
from orchestrator.settings import Settings

LONG_TRANSACTION = 60
CHECK_TIMEOUT = 15.0
WRONG_CLOCK = 60
Result = Literal["ok", "warning", "failed"]


@dataclass(frozen=True)
class Finding:
    check: str
    result: Result
    detail: str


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
        ("webhooks", _webhooks),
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
    with closing(BlockingLink(backend.settings.conninfo, CHECK_TIMEOUT)) as link:
        if not link.can_listen():
            detail = "in transaction mode, so jobs are polled for, and text is not streamed live"
            yield Finding("pooler", "warning", detail)
    if abs(offset := clock.offset()) > WRONG_CLOCK:
        side = "behind" if offset > 0 else "ahead of"
        yield Finding("clock", "warning", f"{abs(offset):,.0f} s {side} the database's")


def _schema(backend: Backend) -> Iterator[Finding]:
    backend.verify()
    yield Finding("schema", "ok", "up to date")
    if backend.run(restore.is_restored()):
        yield Finding("restore", "warning", restore.UNDECIDED)


def _store(backend: Backend) -> Iterator[Finding]:
    # Not among the workers' probes, which one of them might delete before this is read.
    key = f"doctor-{uuid4()}"
    backend.store.put(key, b"probe", "text/plain")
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
    snapshots = backend.run(fleet_queries.snapshots(fleet.routes.values())).values()
    members = [member for snapshot in snapshots for member in snapshot.members]
    yield from asyncio.run(_providers(fleet, members))
    workers, processes = workers_and_processes(backend)
    troubles = {
        process["provider"]: process["error"]
        for process in processes
        if process["error"] and process["state"] in ("idle", "working")
    }
    yield from (Finding(f"model {name}", "warning", why) for name, why in troubles.items())
    if workers:
        yield Finding("workers", "ok", f"{len(workers)} running")
    else:
        yield Finding("workers", "warning", "none is running; start one with `orchestrator worker`")


def _webhooks(backend: Backend) -> Iterator[Finding]:
    for state in backend.run(webhooks.states()):
        troubles = "; ".join(_webhook_troubles(state))
        detail = troubles or f"{state.pending:,} pending"
        yield Finding(f"webhook {state.name}", "warning" if troubles else "ok", detail)


def _webhook_troubles(state: webhooks.State) -> Iterator[str]:
    if state.failing:
        yield f"it is failing ({state.last_error}), with {state.pending:,} pending"
    if state.given_up:
        yield f"{state.given_up:,} given up; see `orchestrator webhooks --retry {state.name}`"
    if state.served:
        return
    if state.pending:
        yield f"{state.pending:,} pending, and no running worker has a secret in {state.secret_env}"
    try:
        signing.read_keys(state.secret_env, os.environ)
    except ConfigError as problem:
        yield f"here, {problem}"


async def _providers(fleet: Fleet, members: list[Member]) -> list[Finding]:
    http = Http()
    names = sorted(fleet.providers)
    try:
        found = await asyncio.gather(*(_provider(name, fleet, members, http) for name in names))
    finally:
        await http.close()
    return [Finding(f"provider {name}", *each) for name, each in zip(names, found, strict=True)]


async def _provider(
    name: str, fleet: Fleet, members: list[Member], http: Http
) -> tuple[Result, str]:
    config = fleet.providers[name].config
    if not fleet.providers[name].enabled:
        return "ok", "disabled"
    if config["kind"] == LOCAL:
        return _local(name, fleet)
    if config["kind"] == REMOTE:
        return _remote(name, fleet)
    try:
        provider = Provider(config, secrets.read_key(config), http)
    except (secrets.MissingKey, ConfigError) as problem:
        if not fleet.serving(name):
            return "failed", f"{problem}, and no running worker serves it"
        result: tuple[Result, str] = "ok", f"a worker serves it; not tried from here: {problem}"
    else:
        result = await _try(provider, [member for member in members if member.provider == name])
    for breaker in fleet.breakers:
        if result[0] != "failed" and breaker.provider == name and breaker.probe_in is not None:
            return "warning", f"its breaker is open ({breaker.error})"
    return result


def _local(name: str, fleet: Fleet) -> tuple[Result, str]:
    """Only its workers can tell. Loading it here could take a GPU's memory from them."""
    serving = fleet.serving(name)
    if problem := fleet.problem(name, fleet.adverts):
        return ("warning", f"on some workers, {problem}") if serving else ("failed", problem)
    if not serving:
        return "warning", unserved(name, fleet.providers[name].config)
    is_loaded = any(name not in advert.loading for advert in serving)
    return "ok", "a worker has its model loaded" if is_loaded else "a worker serves it"


def _remote(name: str, fleet: Fleet) -> tuple[Result, str]:
    if not fleet.serving(name):
        config = fleet.providers[name].config
        return "warning", fleet.problem(name, fleet.adverts) or unserved(name, config)
    is_ready = any(name not in advert.loading for advert in fleet.serving(name))
    return ("ok", "a peer is connected") if is_ready else ("warning", "none of its peers is ready")


async def _try(provider: Provider, members: list[Member]) -> tuple[Result, str]:
    try:
        return "ok", await asyncio.wait_for(provider.check(members), CHECK_TIMEOUT)
    except TimeoutError:
        return "failed", f"no answer within {CHECK_TIMEOUT:g} s"
    except Unchecked as doubt:
        return "warning", provider.scrubber.one_line(str(doubt))
    except Failure as failure:
        result: Result = "warning" if failure.code == "rate_limited" else "failed"
        return result, f"{failure.code}: {failure.message}"
