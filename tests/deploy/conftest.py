from contextlib import ExitStack

import psycopg
import pytest

from orchestrator import Client
from orchestrator.db import schema
from orchestrator.db.embedded import Cluster
from orchestrator.testing import Sandbox
from tests.deploy.tools import DEPLOY, psql


class Installation:
    """Set up as the manual says. Its `sandbox` acts as the schema's owner."""

    def __init__(self, superuser_url, storage_url, stack):
        self.superuser_url, self._storage_url, self._stack = superuser_url, storage_url, stack
        psql(superuser_url, "--file", DEPLOY / "postgres/roles.sql")
        schema.migrate(self.url("owner"))
        self.grant()
        self.sandbox = stack.enter_context(Sandbox(self.url("owner"), storage_url))

    def grant(self):
        psql(self.url("owner"), "--file", DEPLOY / "postgres/grants.sql")

    def url(self, role):
        return self.superuser_url.replace("//orchestrator@", f"//orchestrator_{role}@")

    def env(self, role):
        return self.sandbox.env | {"ORCHESTRATOR_DATABASE_URL": self.url(role)}

    def connect(self, role):
        return self._stack.enter_context(psycopg.connect(self.url(role), autocommit=True))

    def client(self, role):
        return self._stack.enter_context(Client(self.url(role), self._storage_url))


@pytest.fixture
def installed(orchestrator_databases, tmp_path):
    with orchestrator_databases.fresh(migrated=False) as url, ExitStack() as stack:
        yield Installation(url, str(tmp_path / "objects"), stack)


@pytest.fixture
def new_postgres(tmp_path):
    """A server with no roles yet, which asks everyone but its superuser for a password."""
    cluster = Cluster(tmp_path / "postgres")
    cluster.create()
    rules = "local all orchestrator trust\nlocal all all scram-sha-256\n"
    (cluster.folder / "data/pg_hba.conf").write_text(rules)
    cluster.start()
    yield cluster
    cluster.stop()
