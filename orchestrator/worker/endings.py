"""Decides when a worker that is not meant to run for ever has done all that it can."""

import time

from orchestrator.db import upkeep
from orchestrator.domain.errors import Stalled
from orchestrator.routing.fleet import Outage
from orchestrator.routing.lane import Lane
from orchestrator.routing.waiting import explain_wait
from orchestrator.worker.runtime import Runtime


async def is_drained(runtime: Runtime, since: float) -> bool:
    """Whether nothing is left on its routes. Raises `Stalled` where the rest needs a person."""
    view = runtime.view
    lanes = await runtime.watch.run(upkeep.live_lanes())
    await view.learn(lanes["queued"] + lanes["running"])
    if any(map(view.serves, lanes["running"])):
        return False
    queued = [lane for lane in lanes["queued"] if view.serves(lane)]
    if not queued:
        return True
    if lanes["overdue"] or not all(map(view.outages, queued)):
        return False
    await view.refresh()
    uptime = time.monotonic() - since
    if all(_needs_person(runtime, lane, uptime) for lane in queued):
        causes = {explain_wait(Lane.parse(q), view.snapshot(q), view.fleet) for q in queued}
        raise Stalled(f"the remaining jobs cannot run: {'; '.join(sorted(causes))}")
    return False


def all_members_down(runtime: Runtime, lane: str) -> bool:
    """Whether the lane's every member is down, with no probe due that might show otherwise."""
    outages = runtime.view.outages(lane)
    return bool(outages) and not any(_probe_is_due(runtime, outage) for outage in outages)


def _needs_person(runtime: Runtime, lane: str, uptime: float) -> bool:
    view = runtime.view
    members = view.snapshot(lane).members
    providers = [members[index].provider for index in Lane.parse(lane).usable]
    if view.fleet.providers.keys().isdisjoint(providers):
        return False  # Upkeep is about to fail these jobs.
    outages = view.outages(lane)
    # A refusal from before this run may have been mended since, so its probe is waited for.
    return bool(outages) and all(
        outage.needs_person
        and not (_can_probe(runtime, outage) and _is_older(outage, uptime))
        and not _probe_is_due(runtime, outage)
        for outage in outages
    )


def _can_probe(runtime: Runtime, outage: Outage) -> bool:
    return outage.breaker is not None and outage.breaker.provider in runtime.view.providers


def _probe_is_due(runtime: Runtime, outage: Outage) -> bool:
    return (
        _can_probe(runtime, outage) and outage.breaker is not None and not outage.breaker.probe_in
    )


def _is_older(outage: Outage, seconds: float) -> bool:
    return outage.breaker is not None and outage.breaker.changed_ago > seconds
