"""Decides when a worker that is not meant to run for ever has done all that it can."""

import time

from orchestrator.db import jobs, upkeep
from orchestrator.domain.errors import Stalled
from orchestrator.routing.fleet import Breaker, Outage
from orchestrator.worker.runtime import Runtime
from orchestrator.worker.view import View

POLL = 0.1


async def is_drained(runtime: Runtime, since: float) -> bool:
    """Whether nothing is left on its routes. Raises `Stalled` where the rest needs a person."""
    view = runtime.view
    left = await runtime.errands.run(upkeep.jobs_left())
    lanes = [each.lane for each in left.waiting] + [lane for lane, _ in left.unheld]
    await view.learn(lanes + left.running)
    if any(map(view.serves, left.running)):
        return False
    if unheld := [(lane, member) for lane, member in left.unheld if view.serves(lane)]:
        _check_can_resume(view, unheld)
        return False
    if waiting := [each for each in left.waiting if view.serves(each.lane)]:
        await _check_can_go_on(runtime, waiting, since)
        return False
    await runtime.sweep.catch_up()
    return True


async def check_can_run(runtime: Runtime, place: jobs.Place) -> None:
    """Raise `Stalled` if every member is down, and no probe is due that might show otherwise."""
    view, lane = runtime.view, place.lane
    await view.refresh([lane])
    if not view.serves(lane):
        raise Stalled(f"this worker does not serve the route {view.snapshot(lane).route!r}")
    if place.holdup and place.holdup.lasting:
        raise Stalled(place.holdup.reason)
    outages = view.outages(lane)
    if outages and all(breaker.probe_in for breaker in _ours_to_probe(view, outages)):
        raise Stalled(view.explain_wait(lane))


async def _check_can_go_on(runtime: Runtime, waiting: list[upkeep.Waiting], since: float) -> None:
    view = runtime.view
    lanes = [each.lane for each in waiting if not each.lasting]
    if not all(map(view.outages, lanes)):
        return
    # Upkeep is about to fail the jobs that are overdue or abandoned.
    queued = await runtime.errands.run(upkeep.queued_lanes())
    await view.refresh(queued)
    if any(queued.values()) or any(map(view.removed_providers, queued)):
        return
    if not all(_needs_person(view, lane, time.monotonic() - since) for lane in lanes):
        return
    causes = set(map(view.explain_wait, lanes))
    for job_id in (each.held_job for each in waiting if each.lasting and each.held_job):
        place = await runtime.errands.run(jobs.place(job_id))
        if not place or not place.holdup or not place.holdup.lasting:
            return  # Its line is about to be reopened.
        causes.add(f"job {job_id}: {place.holdup.reason}")
    still_waiting = (await runtime.errands.run(upkeep.jobs_left())).waiting
    if not {each.lane for each in waiting} <= {each.lane for each in still_waiting}:
        return  # Upkeep has failed them meanwhile.
    raise Stalled(f"the remaining jobs cannot run: {'; '.join(sorted(causes))}")


def _check_can_resume(view: View, unheld: list[tuple[str, int]]) -> None:
    names = {view.snapshot(lane).members[member].provider for lane, member in unheld}
    # Upkeep sends on the jobs of a provider that was removed.
    if names <= view.fleet.providers.keys() and not any(view.can_be_resumed(*u) for u in unheld):
        raise Stalled(f"jobs are running at {', '.join(sorted(names))}, and no worker has its key")


def _needs_person(view: View, lane: str, uptime: float) -> bool:
    outages = view.outages(lane)
    # A refusal from before this run may have been mended since, so its probe is waited for.
    just_confirmed = all(
        breaker.probe_in and (breaker.changed_ago or 0) < uptime
        for breaker in _ours_to_probe(view, outages)
    )
    return bool(outages) and just_confirmed and all(outage.needs_person for outage in outages)


def _ours_to_probe(view: View, outages: list[Outage]) -> list[Breaker]:
    breakers = (outage.breaker for outage in outages)
    return [breaker for breaker in breakers if breaker and breaker.provider in view.providers]
