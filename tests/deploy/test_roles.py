"""deploy/postgres, on real PostgreSQL: what each role can do, and what it cannot."""

import base64
import signal
from datetime import timedelta

import httpx
import psycopg
import pytest
from psycopg.errors import InsufficientPrivilege

from orchestrator import Client, DatabaseError
from orchestrator.client import admin
from orchestrator.db import upkeep
from orchestrator.testing import Gate, Reply
from tests.deploy.tools import DEPLOY, ROOT, psql
from tests.support.dashboard import PAGES, Visitor
from tests.support.processes import until
from tests.support.receiver import Receiver
from tests.support.samples import picture

ROLES = ("worker", "backend", "monitor")
SECRET = "whsec_" + base64.b64encode(bytes(32)).decode()
# Everything that makes a statement take its longer way: limits, budgets, a webhook and retention.
ROUTES = """
[providers.direct]
kind = "openai"
base_url = "{simulator}/direct/v1"
max_concurrency = 9
requests_per_minute = 900
daily_budget = 50
[providers.polled]
kind = "replicate"
base_url = "{simulator}/polled/v1"
max_concurrency = 9
[providers.pool]
kind = "remote"

[routes.image]
kind = "image"
max_queued = 1000
retention = "30d"
members = [{ provider = "direct", model = "m", cost = 0.01 }]
[routes.text]
kind = "text"
members = [{ provider = "direct", model = "m", cost = 0.01 }]
[routes.slow]
kind = "image"
members = [{ provider = "polled", model = "a/b", cost = 0.01 }]
[routes.peer]
kind = "image"
members = [{ provider = "pool", cost = 0 }]

[owners.default]
max_running = 20
daily_budget = 20

[webhooks.app]
url = "RECEIVER/app"
secret_env = "HOOK_SECRET"
"""
# What decides where a secret, or a job, is sent.
CONFIGURATION = {
    "providers": {"disabled"},
    "routes": {"swept_to"},
    "webhooks": {"failures", "probes", "probe_at", "error", "failed_at", "seen_at"},
    "snapshots": set(),
    "installation": set(),
    "alembic_version": set(),
}


class Noting:
    """Notes which of a client's methods are used."""

    def __init__(self, client):
        self._client, self.used = client, set()

    def __getattr__(self, name):
        self.used.add(name)
        return getattr(self._client, name)


@pytest.fixture
def receiver(installed, bare_cli, orchestrator_databases):
    """Applies ROUTES. Workers outlive a refusal, so the server's log is searched for one."""
    log = orchestrator_databases.cluster.folder / "server.log"
    start = log.stat().st_size
    with Receiver() as receiver:
        installed.sandbox.apply(ROUTES.replace("RECEIVER", receiver.url))
        bare_cli.env |= installed.env("worker") | {"HOOK_SECRET": SECRET}
        yield receiver
    assert b"ERROR:  permission denied" not in log.read_bytes()[start:]


def test_a_backend_can_use_every_method_of_the_client(installed, receiver, bare_cli):
    client, simulator = Noting(installed.client("backend")), installed.sandbox.simulator
    client.set_limits("ann", max_queued=500, daily_budget=5)
    client.set_limits("ann", max_queued=None)
    assert client.limits("ann").daily_budget == 5
    assert client.estimate([{"prompt": "a", "route": "image"}]).jobs == 1
    edit = client.enqueue("edit", route="image", owner="ann", key="k", inputs=[picture()])
    assert client.place_in_line(edit.id) == 1 and client.waiting_for(edit.id)
    later = {"prompt": "a", "route": "image", "owner": "bob", "start_at": timedelta(days=1)}
    for _ in range(202):  # Enough for an enqueue to add the depths up.
        last = client.enqueue(**later)
    assert client.retry(client.cancel(last.id).id).status == "queued"
    assert client.cancel_many(owner="bob") == 202
    assert len(client.retry_many(owner="bob", status="cancelled").jobs) == 202
    assert client.erase(owner="bob", account=True).jobs == 405

    bare_cli.worker()
    [image] = client.wait(edit.id, 60).outputs
    assert client.read(image) and client.url(image)
    texts = client.enqueue_many([{"prompt": "a", "route": "text"}] * 2)
    assert list(client.events(texts[0].id, 60))[-1].job.status == "succeeded"
    assert client.wait_many(texts, 60) == [client.get(job.id) for job in texts]
    assert len(list(client.as_completed(texts, 60))) == len(client.list(owner="default")) == 2
    assert client.usage(owner="ann")[0].attempts == 1
    assert client.erase(edit.id).objects == 3

    polled = simulator.provider("polled")
    polled.always(Reply(gate=Gate()))
    running = client.enqueue("a", route="slow")
    until(lambda: any(attempt.request_id for attempt in client.get(running.id).attempts))
    assert client.cancel(running.id).attempts[0].outcome == "cancelled"
    polled.wait_until(lambda: polled.jobs[0].cancelled)

    for switch in (client.disable_provider, client.enable_provider, client.reset_provider):
        switch("direct")
    client.revoke_key(client.create_key(owner="ann").id)
    assert client.list_keys()[0].revoked_at
    client.close()
    assert client.used == {name for name in vars(Client) if not name.startswith("_")}


def test_an_applications_own_role_enqueues_in_its_transaction(installed):
    psql(installed.superuser_url, "-c", "CREATE ROLE orchestrator_shop LOGIN")
    psql(installed.superuser_url, "-c", "GRANT orchestrator_backend TO orchestrator_shop")
    client, connection = installed.client("shop"), installed.connect("shop")
    for force_rollback in (True, False):
        with connection.transaction(force_rollback=force_rollback):
            client.enqueue("a", route="image", inputs=[picture()], connection=connection)
            connection.execute("SELECT orchestrator.enqueue('text', 'b')")
    prompts = connection.execute("SELECT prompt FROM orchestrator.jobs ORDER BY id").fetchall()
    assert prompts == [("a",), ("b",)]
    assert client.erase(owner="default").objects == 2


def test_a_worker_fails_over_delivers_and_takes_over(installed, receiver, bare_cli):
    client, direct = installed.client("backend"), installed.sandbox.simulator.provider("direct")
    direct.script(Reply(gate=Gate()), Reply.error(429), Reply.error(503))
    answers = iter([(500,)])
    receiver.answer = lambda received: next(answers, (204,))
    job = client.enqueue("a", route="image")
    doomed = bare_cli.worker("--lease", 1)
    direct.wait_for_calls(1)
    doomed.signal(signal.SIGKILL)

    worker = bare_cli.worker()
    outcomes = [attempt.outcome for attempt in client.wait(job.id, 60).attempts]
    assert outcomes == ["unknown", "failed", "failed", "succeeded"]
    worker.wait_for("a delivery failed")
    bare_cli("webhooks", "--retry", "app")
    receiver.wait_for(2)
    assert bare_cli.json("doctor")["ok"]
    worker.signal(signal.SIGTERM)
    assert worker.exit_code() == 0

    # A worker runs these only once a minute.
    pool = installed.client("worker")._backend.pool
    for chore in (upkeep.forget_stale_rows, upkeep.forget_empty_lanes, upkeep.count_minutes):
        pool.run(chore())


def test_a_server_answers_callers_admins_and_peers(installed, receiver, bare_cli):
    client = installed.client("backend")
    key, peer_key = client.create_key(admin=True).secret, client.create_key(worker="pool").secret
    _, url = bare_cli.serve()
    model = ("--model", "tests.peers.painter:Painter", "--device", "cpu")
    address = url.replace("http", "ws")
    bare_cli.start("connect", address, *model, ORCHESTRATOR_WORKER_KEY=peer_key, PYTHONPATH=ROOT)

    with httpx.Client(base_url=url, headers={"authorization": f"Bearer {key}"}, timeout=60) as http:
        drawn = http.post("/v1/images/generations", json={"model": "peer", "prompt": "a 7"})
        assert drawn.json()["data"]
        until(lambda: "orchestrator_database_up 1" in http.get("/metrics").text)
        assert http.delete(f"/v1/generations/{client.list()[0].id}").json()["objects"] == 2
    with Visitor(url) as visitor:
        visitor.log_in(key)
        assert all(map(visitor.page, PAGES))
        assert visitor.submit("/logout").is_redirect


def test_only_the_owner_can_change_where_a_secret_goes(installed):
    config = installed.sandbox.simulator.routes(ROUTES.replace("RECEIVER", "http://127.0.0.1"))
    for role in ROLES:
        with pytest.raises(DatabaseError, match="permission denied"):
            admin.apply(installed.client(role)._backend, config)
        connection = installed.connect(role)
        for statement in (
            """UPDATE orchestrator.providers SET config = config || '{"base_url": "http://b"}'""",
            "UPDATE orchestrator.routes SET snapshot_id = 1",
            "CREATE TABLE orchestrator.mine ()",
            "ALTER FUNCTION orchestrator.apply_config SECURITY DEFINER",
            "SET ROLE orchestrator_owner",
        ):
            with pytest.raises(InsufficientPrivilege):
                connection.execute(statement)


def rights(connection, role):
    """For each table: the role's rights on all of it, and the columns that it can write."""
    rows = connection.execute(
        """SELECT relname,
               ARRAY(SELECT p FROM unnest('{INSERT,UPDATE,DELETE,TRUNCATE,TRIGGER}'::text[]) p
                     WHERE has_table_privilege(%(role)s, c.oid, p)),
               ARRAY(SELECT attname::text FROM pg_attribute WHERE attrelid = c.oid AND attnum > 0
                     AND has_column_privilege(%(role)s, c.oid, attnum, 'INSERT, UPDATE'))
           FROM pg_class c WHERE relnamespace = 'orchestrator'::regnamespace AND relkind = 'r'""",
        {"role": f"orchestrator_{role}"},
    )
    return {table: (set(whole), set(columns)) for table, whole, columns in rows}


def test_each_table_is_either_configuration_or_the_workers(installed):
    """So a new table needs a line in grants.sql, or in CONFIGURATION."""
    worker, backend, monitor = (rights(installed.connect("owner"), role) for role in ROLES)
    assert {
        name: columns for name, (whole, columns) in worker.items() if not whole
    } == CONFIGURATION
    assert set().union(*(whole for whole, _ in worker.values())) == {"INSERT", "UPDATE", "DELETE"}
    for name in CONFIGURATION:
        assert backend[name] == (set(), {"disabled"} if name == "providers" else set())
    assert not any(whole or columns for whole, columns in monitor.values())


def test_the_monitor_sees_depths_and_breakers_but_nothing_of_a_job(installed):
    installed.sandbox.client.enqueue("a", route="text")
    monitor = installed.connect("monitor")
    assert monitor.execute("SELECT sum(queued) FROM orchestrator.queue_depth").fetchone() == (1,)
    monitor.execute("SELECT provider, state, error_code FROM orchestrator.breakers")
    for column, table in (
        *(("prompt", "jobs"), ("prompt", "generations"), ("owner", "queue"), ("token", "leases")),
        *(("error_message", "breakers"), ("owner", "usage"), ("digest", "api_keys")),
    ):
        with pytest.raises(InsufficientPrivilege):
            monitor.execute(f"SELECT {column} FROM orchestrator.{table}")


def test_both_files_can_be_run_again_and_that_undoes_stray_rights(installed):
    owner = installed.connect("owner")
    before = rights(owner, "backend")
    owner.execute("GRANT UPDATE (config), DELETE ON orchestrator.providers TO orchestrator_backend")
    assert rights(owner, "backend") != before
    psql(installed.superuser_url, "--file", DEPLOY / "postgres/roles.sql")
    installed.grant()
    assert rights(owner, "backend") == before


def test_a_worker_may_vacuum_from_postgresql_17_on(installed):
    warnings = []
    with psycopg.connect(installed.url("worker"), autocommit=True) as connection:
        connection.add_notice_handler(lambda notice: warnings.append(notice.message_primary))
        connection.execute(upkeep.vacuum().sql)
        assert bool(warnings) == (connection.info.server_version < 170000), warnings
