import logging
import os
import secrets
import signal

import boto3
import psycopg
import pytest
from hypothesis import settings
from psycopg.conninfo import conninfo_to_dict
from psycopg.rows import dict_row

from orchestrator.testing import Sandbox, Simulator
from orchestrator.worker.options import Options
from tests.support.by_hand import ByHand
from tests.support.processes import Commands
from tests.support.proxy import Proxy
from tests.support.s3 import s3_server
from tests.support.served import Served

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=200)
settings.load_profile("seeded")
# The simulator holds a socket for each call in flight, and one test a thousand streams.
Options(concurrency=600, lease=1, grace=None, routes=None).allow_enough_sockets()
# A run in the background or under nohup ignores these, and so would every process that it starts.
signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGHUP, signal.SIG_DFL)


@pytest.fixture(autouse=True)
def clean_environment(monkeypatch):
    """No test may find the developer's own database, keys, proxy or cloud account."""
    for name in os.environ:
        if name.startswith(("ORCHESTRATOR_", "AWS_", "OPENAI_", "PG")) or name.upper().endswith(
            ("_API_KEY", "_API_TOKEN", "FAL_KEY", "_BASE_URL", "_RUN_HOST", "_PROXY")
        ):
            monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("AWS_CONFIG_FILE", os.devnull)
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", os.devnull)
    logging.getLogger("pyvips").setLevel(logging.ERROR)


@pytest.fixture
def sandbox(orchestrator_sandbox):
    return orchestrator_sandbox


@pytest.fixture
def simulator():
    with Simulator() as simulator:
        yield simulator


@pytest.fixture
def server(simulator):
    return simulator.provider("p")


@pytest.fixture
def client(sandbox):
    return sandbox.client


@pytest.fixture
def sql(sandbox):
    with psycopg.connect(sandbox.database_url, autocommit=True, row_factory=dict_row) as connection:

        def run(statement, *params):
            cursor = connection.execute(statement, params or None)
            return cursor.fetchall() if cursor.description else None

        yield run


@pytest.fixture
def by_hand(sandbox):
    hand = ByHand(sandbox.database_url)
    yield hand
    hand.pool.close()


@pytest.fixture
def bare_cli(tmp_path):
    """The real command, in a folder of its own, with no settings."""
    folder = tmp_path / "cwd"
    folder.mkdir()
    with Commands(folder) as commands:
        yield commands


@pytest.fixture
def cli(sandbox, bare_cli):
    bare_cli.env |= sandbox.env
    return bare_cli


@pytest.fixture
def served(sandbox):
    """The HTTP service, in this process."""
    with Served(sandbox) as served:
        yield served


@pytest.fixture(scope="session")
def s3(tmp_path_factory):
    with s3_server(tmp_path_factory.mktemp("s3")) as server:
        yield server


@pytest.fixture
def bucket(s3, monkeypatch):
    for name, value in s3.env.items():
        monkeypatch.setenv(name, value)
    made = boto3.Session().resource("s3").Bucket(f"test-{secrets.token_hex(6)}")
    made.create()
    return made


@pytest.fixture
def s3_sandbox(orchestrator_databases, bucket):
    with (
        orchestrator_databases.fresh() as url,
        Sandbox(url, f"s3://{bucket.name}/app") as sandbox,
    ):
        yield sandbox


@pytest.fixture
def database_proxy(sandbox, cli):
    """Between the commands and PostgreSQL. The test's own client goes direct."""
    direct = conninfo_to_dict(sandbox.database_url)
    with Proxy(f"{direct['host']}/.s.PGSQL.{direct['port']}") as proxy:
        cli.env["ORCHESTRATOR_DATABASE_URL"] = (
            f"postgres://{direct['user']}@127.0.0.1:{proxy.port}/{direct['dbname']}"
        )
        yield proxy


@pytest.fixture
def store_proxy(s3, s3_sandbox, bare_cli):
    with Proxy(s3.port) as proxy:
        bare_cli.env |= s3_sandbox.env | {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{proxy.port}"}
        yield proxy
