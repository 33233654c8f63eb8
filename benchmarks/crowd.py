"""Times claims and reports in a crowded database, in turn with an empty one.

    python -m benchmarks.crowd [SCALE]

At scale 1 the crowd is a million finished jobs, a million blocked ones and 10,000 owners.
"""

import os
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from datetime import timedelta
from pathlib import Path
from statistics import median
from uuid import uuid4

import psycopg

from orchestrator.db import leases
from orchestrator.testing import Databases, Sandbox
from tests.support.by_hand import ByHand, success

JOBS_EACH = 100
BATCH = 128
NO_SLOTS = leases.Claim("w", str(uuid4()), timedelta(hours=1), 0, {}, None, False)
ROUTES = """
[providers.up]
kind = "openai"
base_url = "{simulator}/unused/v1"
[providers.down]
kind = "openai"
base_url = "{simulator}/unused/v1"
enabled = false

[routes.main]
kind = "text"
max_queued = 1_000_000_000
members = [{ provider = "up", model = "m", cost = 0.01 }]
[routes.down]
kind = "text"
members = [{ provider = "down", model = "m", cost = 0.01 }]

[owners.default]
max_running = 10
daily_budget = 1000
"""
# Copies one real job, evenly over the owners and the last 30 days.
HISTORY = """
    WITH made AS (
        SELECT overlay(gen_random_uuid()::text PLACING left(first_id_at(at)::text, 13) FROM 1)::uuid
               AS id, 'owner-' || n %% %(owners)s AS owner, at, n
        FROM generate_series(1, %(jobs)s) n,
             LATERAL (SELECT now() - interval '30 days' * (1 - n / %(jobs)s::float8)) moment (at)
    ), jobs AS (
        INSERT INTO generations
        SELECT m.id, snapshot_id, route, m.owner, key, fingerprint, priority, prompt, params,
               inputs, mask, metadata, at, start_at, traceparent,
               CASE WHEN n %% 97 = 0 THEN 'failed' ELSE final_status END,
               at, error, warnings, outputs
        FROM made m, generations
    ), attempts AS (
        INSERT INTO calls (generation_id, number, token, worker, provider, model, reason,
                           started_at, outcome, billed, cost, cost_status)
        SELECT id, 1, token, worker, provider, model, reason, at, outcome, billed, cost, cost_status
        FROM made, calls
    )
    INSERT INTO ledger AS l
    SELECT account, utc_day(at), 'up', count(*), count(*), 0, 0, count(*) * 0.01, 0, 0, 0
    FROM made, unnest(ARRAY[owner, '']) account GROUP BY 2, 1 ORDER BY 2, 1
    ON CONFLICT (owner, day, provider) DO UPDATE SET known = l.known + excluded.known"""


class System:
    def __init__(self, sandbox):
        sandbox.apply(ROUTES)
        self.sandbox = sandbox
        self.client = sandbox.client
        self.hand = ByHand(sandbox.database_url)
        self.client.enqueue("a fox", route="main")
        self._offers = self.hand.offers()
        self.hand.play(None)

    def enqueue(self, owners, route="main", **options):
        requests = ({"prompt": "a fox", "route": route, "owner": o, **options} for o in owners)
        return self.client.enqueue_many(requests)

    def claim(self, slots, expected):
        """Gives its seconds, and then finishes the jobs."""
        claim = leases.Claim(
            "w", str(uuid4()), timedelta(hours=1), slots, self._offers, None, False
        )
        started = time.perf_counter()
        claimed = self.hand.pool.run(leases.claim(claim))
        seconds = time.perf_counter() - started
        assert len(claimed.leases) == expected
        self.hand.pool.run(leases.settle(list(map(success, claimed.leases))))
        return seconds

    def command(self, *arguments):
        command = [sys.executable, "-m", "orchestrator", *arguments]
        subprocess.run(command, env=os.environ | self.sandbox.env, check=True, capture_output=True)

    def sql(self, statement, params=None):
        with psycopg.connect(self.sandbox.database_url, autocommit=True) as connection:
            connection.execute("SET search_path = orchestrator")
            connection.execute(statement, params)


def crowd(system, owners):
    """A third of the owners are at their cap, a third over budget and a third scheduled."""
    system.sql(HISTORY, {"owners": len(owners), "jobs": len(owners) * JOBS_EACH})
    capped, poor, scheduled = owners[0::3], owners[1::3], owners[2::3]
    for _ in range(JOBS_EACH * 3 // 4):
        system.enqueue(capped + poor)
        system.enqueue(scheduled, start_at=timedelta(days=1))
    for _ in range(JOBS_EACH // 4):
        system.enqueue(owners, route="down")
    for owner in capped:
        system.client.set_limits(owner, max_running=1)
    for owner in poor:
        system.client.set_limits(owner, daily_budget="0.005")
    while system.hand.claim(BATCH):
        pass
    system.sql("VACUUM ANALYZE")
    system.sql("CHECKPOINT")


def timed(work):
    def measure(system):
        started = time.perf_counter()
        work(system)
        return time.perf_counter() - started

    return measure


def claim_of(count):
    def measure(system):
        system.enqueue([f"active-{n}" for n in range(count)])
        return system.claim(BATCH, count)

    return measure


def compare(name, measure, systems, rounds):
    runs = [[measure(system) for system in systems] for _ in range(rounds)]
    empty, crowded = (median(column) * 1000 for column in zip(*runs, strict=True))
    print(f"| {name} | {empty:.2f} | {crowded:.2f} | {crowded / empty:.1f} |", flush=True)


def report(systems, owners):
    print("| Milliseconds | Empty | Crowded | Ratio |\n|---|---|---|---|")
    compare("A claim of one job", claim_of(1), systems, 500)
    compare(f"A claim of {BATCH} owners' jobs", claim_of(BATCH), systems, 20)
    compare("A claim that finds nothing", claim_of(0), systems, 500)
    calls = {
        "`enqueue`": lambda s: s.enqueue(["other"], route="down"),
        "`list()`": lambda s: s.client.list(),
        "`list(owner=)`": lambda s: s.client.list(owner=owners[0]),
        "`list(status='succeeded')`": lambda s: s.client.list(status="succeeded"),
        "`usage(owner=)`": lambda s: s.client.usage(owner=owners[0]),
        "`usage(by=['provider'])`": lambda s: s.client.usage(by=["provider"]),
    }
    for name, work in calls.items():
        compare(name, timed(work), systems, 60)
    commands = [
        "list",
        "list --status failed",
        "status",
        "usage",
        "usage --by owner",
        "usage --csv",
    ]
    for line in commands:
        measure = timed(lambda system, line=line: system.command(*line.split()))
        compare(f"`orchestrator {line}`", measure, systems, 5)

    # The crowd is let loose, and the empty one gets a single owner's backlog.
    systems[0].enqueue(["only"] * 500)
    systems[1].sql("DELETE FROM owner_limits WHERE NOT from_file; SELECT look_again_at_all()")
    while systems[1].hand.pool.run(leases.claim(NO_SLOTS)).again:
        pass
    compare("A claim of one, once unblocked", lambda system: system.claim(1, 1), systems, 500)


def main(scale):
    owners = [f"owner-{n}" for n in range(round(10_000 * scale))]
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        databases = stack.enter_context(Databases(folder))
        urls = [stack.enter_context(databases.fresh()) for _ in range(2)]
        systems = [System(stack.enter_context(Sandbox(url, str(folder / "store")))) for url in urls]
        crowd(systems[1], owners)
        systems[0].sql("VACUUM ANALYZE")
        report(systems, owners)


if __name__ == "__main__":
    main(float(sys.argv[1]) if sys.argv[1:] else 1)
