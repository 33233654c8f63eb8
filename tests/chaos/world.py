"""The servers and workers of one run. Each process has proxies of its own, for faults to act on."""

import base64
import os
import random
import secrets
import subprocess
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path
from unittest import mock

import boto3
import psycopg
from psycopg.conninfo import conninfo_to_dict

from orchestrator import Client
from orchestrator.testing import Databases, Sandbox
from tests.chaos.providers import Providers
from tests.chaos.terms import LEASE
from tests.support.processes import COMMAND
from tests.support.proxy import Proxy
from tests.support.receiver import Receiver
from tests.support.s3 import PASSWORD, s3_server

WORKERS = 4
STORAGE_URL = "s3://chaos/app"


class Machine:
    """Where a worker runs, and then those that replace it. It has a provider key of its own."""

    def __init__(self, world, name):
        self.name = name
        self.key = f"sk-{secrets.token_hex(16)}"
        self.database = world.stack.enter_context(Proxy(world.database_socket))
        self.store = world.stack.enter_context(Proxy(world.s3.port))
        self.database_url = (
            f"postgres://orchestrator:{world.password}@127.0.0.1:{self.database.port}/migrated"
        )
        self.processes = []
        self.killed = set()
        self._world = world
        world.stack.callback(self._kill_all)

    @property
    def env(self):
        return {
            "ORCHESTRATOR_DATABASE_URL": self.database_url,
            "ORCHESTRATOR_STORAGE_URL": STORAGE_URL,
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{self.store.port}",
            "PROVIDER_KEY": self.key,
            "WEBHOOK_SECRET": self._world.webhook_secret,
        }

    @property
    def worker(self):
        return self.processes[-1]

    def start_worker(self):
        path = self._world.folder / f"{self.name}-{len(self.processes)}.log"
        with path.open("w") as log:
            command = [*COMMAND, "worker", "--lease", str(LEASE)]
            process = subprocess.Popen(command, env=os.environ | self.env, stdout=log, stderr=log)
        self.processes.append(process)
        while '"started"' not in path.read_text() and process.poll() is None:
            time.sleep(0.1)

    def _kill_all(self):
        for process in self.processes:
            process.kill()
            process.wait()


class World:
    def __init__(self, stack, folder, terms, seed):
        self.stack, self.folder = stack, folder
        self.password = secrets.token_hex(12)
        self.webhook_secret = f"whsec_{base64.b64encode(secrets.token_bytes(32)).decode()}"
        self._start_store()
        self.cluster = stack.enter_context(Databases(folder)).cluster
        self.sandbox = stack.enter_context(Sandbox(self.cluster.url("migrated"), STORAGE_URL))
        self.sql(Path(__file__).with_name("witness.sql").read_text())

        self.receiver = stack.enter_context(Receiver())
        chance = random.Random(f"{seed} webhooks")
        self.receiver.answer = lambda _: (500 if chance.random() < 0.03 else 204,)
        self.sandbox.apply(terms.routes(f"{self.receiver.url}/app"))
        self.providers = Providers(self.sandbox.simulator, seed)

        self.machines = [Machine(self, f"machine{number}") for number in range(WORKERS)]
        self.web = Machine(self, "web")
        with mock.patch.dict(os.environ, self.web.env):
            self.client = stack.enter_context(Client())
            self.client._backend.store  # noqa: B018 (it reads the environment on first use)

    @property
    def database_socket(self):
        direct = conninfo_to_dict(self.cluster.url())
        return f"{direct['host']}/.s.PGSQL.{direct['port']}"

    @property
    def secrets(self):
        keys = [machine.key for machine in self.machines]
        return [*keys, self.password, self.webhook_secret.removeprefix("whsec_"), PASSWORD]

    def sql(self, statement, *params):
        with psycopg.connect(self.sandbox.database_url, autocommit=True) as connection:
            cursor = connection.execute(statement, params or None)
            return cursor.fetchall() if cursor.description else None

    def _start_store(self):
        self.s3 = self.stack.enter_context(s3_server(self.folder / "s3"))
        self.stack.enter_context(mock.patch.dict(os.environ, self.s3.env))
        self.bucket = boto3.Session().resource("s3").Bucket("chaos")
        self.bucket.create()


@contextmanager
def world(folder, terms, seed):
    with ExitStack() as stack:
        yield World(stack, folder, terms, seed)
