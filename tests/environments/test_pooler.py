"""Through a real PgBouncer in transaction mode, with no option set on our side."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import psycopg
import pytest
from psycopg.conninfo import conninfo_to_dict
from standardwebhooks import Webhook

from orchestrator import Client
from orchestrator.client import wait
from orchestrator.db import upkeep
from orchestrator.testing import Gate, Reply, Sandbox
from tests.environments import flows
from tests.environments.flows import JOBS, SECRET, TEXT
from tests.environments.pgbouncer import POOL_SIZE, pgbouncer
from tests.local.conftest import stage  # noqa: F401
from tests.peers.pool import Pool as Peers
from tests.support.by_hand import ByHand
from tests.support.polled import until_saved, use_replicate
from tests.support.processes import until
from tests.support.receiver import Receiver
from tests.support.samples import enqueue, picture, routes, stored_files
from tests.support.served import Served

BOTH_LEVELS = pytest.mark.parametrize("isolation", ["read committed", "repeatable read"])
SESSION = """SELECT pg_backend_pid(), current_setting('default_transaction_isolation'),
                    ARRAY(SELECT pg_listening_channels()),
                    ARRAY(SELECT statement FROM pg_prepared_statements),
                    ARRAY(SELECT objid FROM pg_locks
                          WHERE locktype = 'advisory' AND pid = pg_backend_pid())"""


@pytest.fixture
def isolation():
    return "repeatable read"


@contextmanager
def pooled(url, isolation, **options):
    with psycopg.connect(url, autocommit=True) as connection:
        name = conninfo_to_dict(url)["dbname"]
        connection.execute(f"ALTER DATABASE {name} SET default_transaction_isolation='{isolation}'")
    with pgbouncer(url, **options) as pooled_url:
        yield pooled_url


@pytest.fixture
def sandbox(orchestrator_databases, isolation, tmp_path):
    """Each test also shows that it left nothing in the sessions, which an application shares."""
    with orchestrator_databases.fresh() as direct, pooled(direct, isolation) as url:
        with Sandbox(url, str(tmp_path / "objects")) as sandbox:
            yield sandbox
        with ExitStack() as stack:
            connections = [stack.enter_context(psycopg.connect(url)) for _ in range(POOL_SIZE)]
            sessions = [connection.execute(SESSION).fetchone() for connection in connections]
        assert [session[1:] for session in sessions] == [(isolation, [], [], [])] * POOL_SIZE


def test_the_commands_set_up_an_empty_database(orchestrator_databases, bare_cli, server, tmp_path):
    file = tmp_path / "routes.toml"
    file.write_text(routes("p", p=f"base_url = '{server.base_url}'"))
    server.protocol.models.add("m")
    with (
        orchestrator_databases.fresh(migrated=False) as direct,
        pooled(direct, "repeatable read") as url,
    ):
        bare_cli.env |= {"ORCHESTRATOR_DATABASE_URL": url, "ORCHESTRATOR_STORAGE_URL": "objects"}
        bare_cli("migrate")
        bare_cli("apply", file)
        assert "in transaction mode" in bare_cli("doctor").stdout
        assert "A simulated answer to: a fox" in bare_cli("generate", "a fox").stdout


@BOTH_LEVELS
def test_jobs_from_enqueue_to_erasure(sandbox, client):
    prompt = "it's 100% a \\ fox %s'); --"
    image = {"route": "image", "owner": "ann", "inputs": [picture()]}
    with psycopg.connect(sandbox.database_url, prepare_threshold=None) as connection:
        client.enqueue("rolled back", route="text", connection=connection)
        connection.rollback()
        borrowed = client.enqueue(prompt, connection=connection, **image)
    own = client.enqueue(prompt, **image)
    # More than five times, after which psycopg would prepare the statement.
    texts = [client.enqueue(prompt, route="text", owner="ann") for _ in range(8)]
    with sandbox.working(), sandbox.working():
        jobs = client.wait_many([borrowed, own, *texts], 60)
    assert [job.status for job in jobs] == ["succeeded"] * 10
    assert [call.prompt for call in sandbox.provider.calls] == [prompt] * 10
    assert client.read(jobs[0].outputs[0]).startswith(b"\x89PNG")
    assert sum(line.attempts for line in client.usage(owner="ann")) == 10
    assert client.erase(owner="ann").jobs == 10
    assert (client.list(), stored_files(sandbox)) == ([], [])
    for chore in (upkeep.vacuum, upkeep.forget_stale_rows, upkeep.count_minutes):
        client._backend.run(chore())


@BOTH_LEVELS
def test_a_cap_is_exact_under_racing_claimers(sandbox, client):
    sandbox.apply(routes("a", a="max_concurrency = 17"))
    enqueue(client, 60)
    hand = ByHand(sandbox.database_url)
    offers = hand.offers()
    with ThreadPoolExecutor(6) as threads:
        batches = list(threads.map(lambda _: hand.claim(2, offers=offers), range(30)))
    hand.pool.close()
    assert sum(map(len, batches)) == len(client.list(status="running")) == 17


def test_a_cancel_reaches_a_call_and_a_polled_job(sandbox, client):
    replicate, _ = use_replicate(sandbox, "", "direct, tier = 1")
    direct = sandbox.simulator.provider("direct")
    direct.always(Reply(gate=Gate()))
    with sandbox.working(lease=2):
        job = client.enqueue("polled")
        until_saved(sandbox, replicate)
        client.cancel(job.id)
        replicate.wait_until(lambda: replicate.jobs[0].cancelled)
        client.disable_provider("r")
        job = client.enqueue("direct")
        direct.wait_for_calls(1)
        client.cancel(job.id)
        direct.wait_until(lambda: direct.calls[0].abandoned)


def test_a_waiter_need_not_wait_for_its_own_next_poll(sandbox, client, monkeypatch):
    monkeypatch.setattr(wait, "POLL_EVERY", 3600)
    first, second = (client.enqueue("a fox", route="text") for _ in range(2))
    client.cancel(first.id)
    finished = client.as_completed([first, second])
    assert next(finished).id == first.id
    client.cancel(second.id)
    assert next(finished).id == second.id


@BOTH_LEVELS
def test_events_the_service_and_webhooks(sandbox, client, monkeypatch):
    monkeypatch.setenv("HOOK_SECRET", SECRET)
    sandbox.provider.always(Reply(text=TEXT))
    with Receiver() as receiver, Served(sandbox) as served:
        sandbox.apply(routes("simulated", extra=flows.webhook_entry(receiver)))
        http, admin = served.http("ann"), served.http()
        with sandbox.working():
            assert flows.followed_text(client, client.enqueue("a fox").id) == TEXT
            job = http.post(JOBS, json={"prompt": "a fox"}).json()
            assert flows.streamed_text(http, job["id"]) == TEXT
            assert flows.streamed_chat(http, "main") == TEXT
            for each in receiver.wait_for(3):
                assert Webhook(SECRET).verify(each.body, each.headers)["data"]["finished_at"]
        assert len(http.get(JOBS).json()["data"]) == 2
        assert admin.get("/metrics").status_code == admin.get("/readyz").status_code == 200


def test_a_peer_makes_a_job(sandbox, client, cli, stage):  # noqa: F811
    with ExitStack() as stack:
        peers = Peers(sandbox, cli, stage, stack)
        peer = peers.connect()
        assert client.wait(client.enqueue("a fox").id, 60).outputs[0].text == "A FOX"
        peer.popen.kill()
        until(lambda: not peers.peers())


def test_text_is_still_live_through_a_pooler_in_session_mode(orchestrator_sandbox):
    sandbox, gate = orchestrator_sandbox, Gate()
    sandbox.provider.always(Reply(text=TEXT, stream_gate=gate))
    with (
        pooled(sandbox.database_url, "repeatable read", mode="session", size=20) as url,
        Client(url, sandbox.storage_url) as client,
    ):
        sandbox.database_url = url
        with sandbox.working():
            job = client.enqueue("a fox", route="text")
            sandbox.provider.wait_for_calls(1)
            assert flows.followed_text(client, job.id, on_text=gate.open) == TEXT
