"""Keeps a worker and a server under a steady load, and exits 1 if either of them grows.

python -m benchmarks.soak [MINUTES]
"""

import base64
import os
import secrets
import sys
import tempfile
import threading
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

import boto3
import psutil
import psycopg

from benchmarks.soak_load import ROUTES, Load
from orchestrator.testing import Databases, Sandbox
from tests.support.processes import Commands
from tests.support.receiver import Receiver
from tests.support.s3 import s3_server

VISITS_A_SECOND = 10
# As parts of the run. Caches and pools fill before the first.
EARLY, LATE = (0.2, 0.4), (0.8, 1.0)
CLAIMS = """SELECT sum(calls)::float, sum(total_exec_time),
                   sum(shared_blks_hit + shared_blks_read)::float
            FROM pg_stat_statements WHERE query LIKE 'SELECT orchestrator.claim(%'"""
BACKENDS = "SELECT pid FROM pg_stat_activity WHERE application_name = %s"


@dataclass(frozen=True)
class Row:
    """A quantile of a series, which may grow by `share` of itself and by `slack`."""

    series: str
    share: float | None  # None where it is only shown.
    slack: float = 0
    quantile: float = 0.5

    def has_grown(self, early, late):
        return self.share is not None and late > early * (1 + self.share) + self.slack


ROWS = [
    *(
        row
        for name in ("worker", "server")
        for row in (
            Row(f"{name}: resident MB", 0.03),
            Row(f"{name}: descriptors", 0, slack=8),
            Row(f"{name}: threads", 0, slack=2),
            Row(f"{name}: connections", 0, slack=1),
            # It keeps a plan for each statement, and a seldom used one meets some of them late.
            Row(f"{name}: private MB of a connection's backend", 0.25),
        )
    ),
    Row("claim: buffers touched", 0.25),
    # Whatever else the machine does moves the median, but hardly the quickest seconds.
    Row("claim: ms", 0.5, quantile=0.1),
    Row("claim: ms", None),
]


class Sampler:
    def __init__(self, connection, processes):
        # By name, a list of (part of the run, value).
        self.series = defaultdict(list)
        self._connection = connection
        self._processes = processes
        self._claims = None

    def sample(self, at):
        for name, process in self._processes.items():
            for what, value in self._of_process(name, process).items():
                self.series[f"{name}: {what}"].append((at, value))
        before, self._claims = self._claims, self._connection.execute(CLAIMS).fetchone()
        if before and before[0] and (calls := self._claims[0] - before[0]):
            self.series["claim: ms"].append((at, (self._claims[1] - before[1]) / calls))
            self.series["claim: buffers touched"].append(
                (at, (self._claims[2] - before[2]) / calls)
            )

    def _of_process(self, name, process):
        if process.status() == psutil.STATUS_ZOMBIE:
            sys.exit(f"The {name} has exited.")
        family = [process, *process.children(recursive=True)]
        pids = [pid for (pid,) in self._connection.execute(BACKENDS, [name])]
        return {
            "resident MB": _total(family, lambda each: each.memory_info().rss) / 1e6,
            "descriptors": _total(family, psutil.Process.num_fds),
            "threads": _total(family, psutil.Process.num_threads),
            "connections": len(pids),
            "private MB of a connection's backend": _total(pids, _private)
            / max(len(pids), 1)
            / 1e6,
        }


def _total(processes, measure):
    total = 0
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            total += measure(process)
    return total


def _private(pid):
    memory = psutil.Process(pid).memory_info()
    return memory.rss - memory.shared


def report(series, minutes):
    """Prints the two windows side by side. Gives the names of what has grown."""
    spans = [f"{start * minutes:g}-{end * minutes:g} min" for start, end in (EARLY, LATE)]
    print(f"{'':55}{spans[0]:>12}{spans[1]:>12}")
    grown = []
    for row in ROWS:
        early, late = (_quantile(series[row.series], span, row.quantile) for span in (EARLY, LATE))
        name = row.series + ("" if row.quantile == 0.5 else f", {row.quantile:g} quantile")
        verdict = "  GREW" if row.has_grown(early, late) else ""
        print(f"{name:55}{early:12.2f}{late:12.2f}{verdict}")
        grown += [name] if verdict else []
    return grown


def _quantile(samples, span, quantile):
    values = sorted(value for at, value in samples if span[0] <= at <= span[1])
    return values[int(len(values) * quantile)]


def _sandbox(stack, folder):
    """On a PostgreSQL that counts what each statement costs, and on a real S3 server."""
    os.environ.update(stack.enter_context(s3_server(folder / "s3")).env)
    boto3.client("s3").create_bucket(Bucket="soak")
    databases = stack.enter_context(Databases(folder))
    with psycopg.connect(databases.cluster.conninfo(), autocommit=True) as connection:
        connection.execute("ALTER SYSTEM SET shared_preload_libraries = pg_stat_statements")
    databases.cluster.stop()
    databases.cluster.start()
    return stack.enter_context(Sandbox(stack.enter_context(databases.fresh()), "s3://soak"))


def soak(minutes):
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        sandbox, receiver = _sandbox(stack, folder), stack.enter_context(Receiver())
        sandbox.apply(ROUTES.replace("{receiver}", receiver.url))
        connection = stack.enter_context(psycopg.connect(sandbox.database_url, autocommit=True))
        connection.execute("CREATE EXTENSION pg_stat_statements")
        commands = stack.enter_context(Commands(folder))
        secret = f"whsec_{base64.b64encode(secrets.token_bytes(32)).decode()}"
        commands.env |= sandbox.env | {"SOAK_WEBHOOK_SECRET": secret}
        worker = commands.worker(PGAPPNAME="worker")
        server, url = commands.serve(PGAPPNAME="server")
        started = {"worker": worker, "server": server}
        sampler = Sampler(connection, {n: psutil.Process(p.popen.pid) for n, p in started.items()})

        load, stopping, began = Load(sandbox, url), threading.Event(), time.monotonic()
        with ThreadPoolExecutor(1) as thread:
            loading = thread.submit(load.run, VISITS_A_SECOND, stopping)
            try:
                while (at := (time.monotonic() - began) / 60 / minutes) < 1 and not loading.done():
                    sampler.sample(at)
                    time.sleep(1)
            finally:
                stopping.set()
            loading.result()
        print(f"{load.visits.total():,} visits, {len(receiver.received):,} webhooks: ", end="")
        print(", ".join(f"{count:,} {name}" for name, count in load.visits.most_common()))
    for error, count in load.errors.most_common():
        print(f"{count} failed: {error}")
    return 1 if report(sampler.series, minutes) or load.errors else 0


if __name__ == "__main__":
    sys.exit(soak(float(sys.argv[1]) if len(sys.argv) > 1 else 20))
