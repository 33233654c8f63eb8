"""One side's run, on the PostgreSQL, MinIO and provider that all sides share."""

import os
import secrets
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import boto3
import httpx
import psycopg

from orchestrator.testing import Databases
from tests.support.s3 import free_port, s3_server, wait_until_serving

HERE = Path(__file__).parent


@dataclass(frozen=True)
class Side:
    name: str
    python: str
    # Queries. The bare loop has no database.
    any_unfinished: str = ""
    succeeded: str = ""
    queued: str = ""

    @property
    def command(self):
        return [self.python, HERE / "sides" / f"{self.name}.py"]


def sides(peers_python):
    all_sides = (
        Side(
            "ours",
            sys.executable,
            """(SELECT 1 FROM orchestrator.leases LIMIT 1)
               UNION (SELECT 1 FROM orchestrator.queue ORDER BY id DESC LIMIT 1)""",
            "SELECT count(*) FROM orchestrator.jobs WHERE status = 'succeeded'",
            "SELECT count(*) FROM orchestrator.queue",
        ),
        Side(
            "baseline",
            peers_python,
            """SELECT 1 FROM procrastinate_jobs
               WHERE status IN ('todo', 'doing') AND task_name <> 'rescue' LIMIT 1""",
            """SELECT count(*) FROM procrastinate_jobs
               WHERE status = 'succeeded' AND task_name <> 'rescue'""",
            "SELECT count(*) FROM procrastinate_jobs",
        ),
        Side(
            "pgq",
            peers_python,
            "SELECT 1 FROM pgqueuer ORDER BY id DESC LIMIT 1",
            "SELECT count(*) FROM pgqueuer_log WHERE status = 'successful'",
            "SELECT count(*) FROM pgqueuer",
        ),
        Side("bare", sys.executable),
    )
    return {side.name: side for side in all_sides}


class Trial:
    """It has a database and a bucket of its own."""

    def __init__(self, side, database, provider):
        self.side, self.database, self.provider = side, database, provider
        self.bucket = boto3.resource("s3").create_bucket(Bucket=f"bench-{secrets.token_hex(4)}")
        self.env = os.environ | {
            "DATABASE": database,
            "PROVIDER": provider,
            "BUCKET": self.bucket.name,
        }
        self._processes = []
        if side.succeeded:
            self.run("set_up")
        self.set(delay=0, down=0, gather=0)
        self.calls()

    def output_of(self, *arguments):
        command = [*self.side.command, *map(str, arguments)]
        return subprocess.check_output(command, env=self.env, text=True).strip()

    def run(self, *arguments):
        return [float(line) for line in self.output_of(*arguments).split()]

    @contextmanager
    def running(self, *arguments):
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        command = [*self.side.command, *map(str, arguments)]
        with subprocess.Popen(command, env=self.env, **quiet) as process:
            self._processes.append(process)
            try:
                yield process
            finally:
                self._processes.remove(process)
                process.terminate()

    @contextmanager
    def warm_worker(self, *arguments):
        """One that has made a first call. Those jobs count among the finished."""
        with self.running("work", *arguments) as process:
            self.run("enqueue_many", "text", WARM_UP)
            self.wait()
            self.calls()
            yield process

    def set(self, **settings):
        for name, value in settings.items():
            httpx.get(f"{self.provider}/set?{name}={value}")

    def calls(self):
        """Since the last time: each one's time, and whether it was refused."""
        return httpx.get(f"{self.provider}/calls").json()

    def sql(self, statement):
        with psycopg.connect(self.database, autocommit=True) as connection:
            return connection.execute(statement).fetchone()[0]

    def wait(self, meanwhile=lambda: None):
        """Gives the time when no job was left."""
        with psycopg.connect(self.database, autocommit=True) as connection:
            while connection.execute(self.side.any_unfinished).fetchone():
                assert any(p.poll() is None for p in self._processes), "its worker has exited"
                meanwhile()
                time.sleep(0.05)
        return time.time()

    def succeeded(self):
        return self.sql(self.side.succeeded)

    def objects(self):
        return len(list(self.bucket.objects.all()))


WARM_UP = 5


@contextmanager
def servers():
    """Gives a function that makes a measurement of a side."""
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        os.environ.update(stack.enter_context(s3_server(folder / "s3")).env)
        port = free_port()
        command = [sys.executable, HERE / "provider.py", str(port)]
        provider = stack.enter_context(subprocess.Popen(command))
        stack.callback(provider.kill)
        wait_until_serving(provider, url := f"http://127.0.0.1:{port}/v1")
        databases = stack.enter_context(Databases(folder))

        def measure(workload, side):
            with databases.fresh(migrated=False) as database:
                trial = Trial(side, database, url)
                figures = workload(trial)
                trial.bucket.objects.delete()
                return figures

        yield measure
