"""One run: jobs under faults, then calm, then upkeep, and the evidence of it all."""

import subprocess
import time
from contextlib import suppress

from tests.chaos import evidence
from tests.chaos.backend import Backend, plan_orders
from tests.chaos.faults import striking
from tests.chaos.terms import Terms
from tests.chaos.world import world as new_world

PATIENCE = 240
_LIVE_ROWS = {
    "queue": "count(*) FROM orchestrator.queue",
    "leases": "count(*) FROM orchestrator.leases",
    "depths": "coalesce(sum(jobs), 0) FROM orchestrator.depths",
    "unwanted": "count(*) FROM orchestrator.unwanted",
    "deliveries": "count(*) FROM orchestrator.deliveries",
}
_UPKEEP_ROWS = {
    "litter": "count(*) FROM orchestrator.litter",
    "uploads": "count(*) FROM orchestrator.uploads WHERE due_at < 'infinity'",
}
_A_DAY_PASSES = """
    UPDATE orchestrator.uploads SET due_at = now() WHERE due_at < 'infinity';
    UPDATE orchestrator.litter SET due_at = now(), since = now() - interval '25 h'"""


def run(folder, jobs, seed, *, fence=True, only=None):
    folder.mkdir(exist_ok=True)
    terms, orders = Terms(jobs), plan_orders(jobs, seed)
    with new_world(folder, terms, seed) as world:
        if not fence:
            _remove_the_fence(world)
        for machine in world.machines:
            machine.start_worker()
        backend = Backend(world.client, world.web.database_url)
        with striking(world, seed, only) as faults:
            backend.place(orders)
        world.providers.behaving = True
        left = _wait_for_none(world, _LIVE_ROWS)
        if not left:
            backend.finish()
        left |= _wait_for_none(world, _LIVE_ROWS | _UPKEEP_ROWS, meanwhile=_A_DAY_PASSES)
        _stop_workers(world)
        seen = evidence.collect(world, terms, orders, faults, left)
        for owner in {order.request["owner"] for order in orders}:
            world.sandbox.client.erase(owner=owner)
        seen.objects_after_erasure = list(evidence.read_objects(world.bucket))
        return seen


def _remove_the_fence(world):
    """Workers' results and renewals are then taken whatever their token."""
    fences = {"settle": "AND l.token = batch[place].token", "renew": "AND l.token = held.token"}
    for name, fence in fences.items():
        [[source]] = world.sql("SELECT pg_get_functiondef(%s::regproc)", f"orchestrator.{name}")
        assert fence in source
        world.sql(source.replace(fence, ""))


def _wait_for_none(world, rows, meanwhile="SELECT"):
    """Gives what is left once it has waited long enough."""
    deadline = time.monotonic() + PATIENCE
    while True:
        world.sql(meanwhile)
        [counts] = world.sql("SELECT " + ", ".join(f"(SELECT {each})" for each in rows.values()))
        left = {name: count for name, count in zip(rows, counts, strict=True) if count}
        if not left or time.monotonic() > deadline:
            return left
        time.sleep(2)


def _stop_workers(world):
    for machine in world.machines:
        machine.worker.terminate()
    for process in (process for machine in world.machines for process in machine.processes):
        with suppress(subprocess.TimeoutExpired):
            process.wait(PATIENCE / 2)
