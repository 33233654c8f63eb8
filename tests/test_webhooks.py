import signal
import subprocess
import time
from base64 import b64encode
from datetime import datetime, timedelta

import psycopg
import pytest
from standardwebhooks import Webhook, WebhookVerificationError

from orchestrator import ConfigError, NotFound
from orchestrator.client import reports
from orchestrator.db import erasure, webhooks
from orchestrator.db.binaries import find_binaries
from orchestrator.routing import signing
from orchestrator.testing import Gate, Reply
from orchestrator.worker import runtime
from orchestrator.worker.endpoint import MOST_AT_ONCE
from tests.support.processes import until
from tests.support.receiver import Receiver
from tests.support.samples import enqueue, routes, run, statuses

SECRET, OTHER = (f"whsec_{b64encode(bytes(range(n, n + 32))).decode()}" for n in (1, 200))


@pytest.fixture
def receiver(monkeypatch):
    monkeypatch.setenv("HOOK_SECRET", SECRET)
    with Receiver() as receiver:
        yield receiver


@pytest.fixture
def configure(sandbox, receiver):
    """Each keyword is a webhook, with any more lines of its entry."""

    def apply(route="", url=receiver.url, **hooks):
        tables = "".join(
            f"[webhooks.{name}]\nurl = '{url}/{name}'\nsecret_env = 'HOOK_SECRET'\n{lines}\n"
            for name, lines in hooks.items()
        )
        other = "[routes.other]\nkind = 'text'\nmembers = [{ provider = 'simulated', model = 'm' }]"
        return sandbox.apply(routes("simulated", route=route, extra=f"{tables}{other}"))

    apply(app="")
    return apply


def state(client):
    return reports.status(client._backend)["webhooks"][0]


def cancelled(client, count=1, route="main", **options):
    ids = enqueue(client, count, route=route, **options)
    client.cancel_many(route=route)
    return ids


def age(sql, span):
    sql("UPDATE orchestrator.deliveries SET since = since - %s::interval", span)


def make_due(sql):
    sql("UPDATE orchestrator.deliveries SET due_at = now(), held_until = NULL")


def test_the_library_verifies_a_delivery_with_either_secret(cli, client, configure, receiver):
    cli("generate", 'a "fox" 🦊 %s', "--route", "main", HOOK_SECRET=f"{OTHER} {SECRET.rstrip('=')}")
    [job], [got] = client.list(), receiver.received
    for secret in (SECRET, OTHER):
        event = Webhook(secret).verify(got.body, got.headers)
    assert event["type"] == "generation.succeeded"
    assert datetime.fromisoformat(event["timestamp"]) == job.finished_at
    assert got.body.decode().endswith(f'"data":{job.model_dump_json()}}}')
    assert got.headers["content-type"] == "application/json"
    with pytest.raises(WebhookVerificationError):
        Webhook(SECRET).verify(got.body + b" ", got.headers)
    assert state(client)["pending"] == 0


def test_every_ending_reaches_the_webhooks_that_want_it(sandbox, client, sql, configure, receiver):
    configure(app="", failures="events = ['failed']", others="routes = ['other']")
    [dropped] = cancelled(client, route="other")
    sandbox.provider.script(
        Reply(), Reply.error(400, "content_policy_violation"), Reply(gate=Gate())
    )
    made, refused = run(sandbox, route="main").id, run(sandbox, route="main").id
    with sandbox.working():
        [slow] = enqueue(client, 1, route="main")
        sandbox.provider.wait_for_calls(3)
        [stale] = enqueue(client, 1, route="main", start_at=timedelta(1))
        sql("UPDATE orchestrator.leases SET deadline = now()")
        sql("UPDATE orchestrator.queue SET expires_at = now()")
        got = receiver.wait_for(5)
        until(lambda: not sql("TABLE orchestrator.deliveries"))
    types = {e.job["id"]: Webhook(SECRET).verify(e.body, e.headers)["type"] for e in got}
    assert types == {
        made: "generation.succeeded",
        dropped: "generation.cancelled",
        **dict.fromkeys((refused, slow, stale), "generation.failed"),
    }
    assert {each.job["id"] for each in receiver.at("/failures")} == {refused, slow, stale}
    assert [each.job["id"] for each in receiver.at("/others")] == [dropped]


def test_a_killed_workers_delivery_is_repeated_with_its_id(cli, client, sql, configure, receiver):
    receiver.answer = lambda _: None
    worker = cli.worker()
    enqueue(client, 1, route="main")
    receiver.wait_for(1)
    worker.signal(signal.SIGKILL)
    worker.exit_code()
    receiver.answer = lambda _: (200,)
    cli("worker", "--drain")
    assert len(receiver.received) == 1  # Its lease still holds.
    until(lambda: time.time() >= int(receiver.received[0].headers["webhook-timestamp"]) + 1)
    make_due(sql)
    cli("worker", "--drain")
    first, second = receiver.received
    assert (first.headers["webhook-id"], first.body) == (second.headers["webhook-id"], second.body)
    assert int(first.headers["webhook-timestamp"]) < int(second.headers["webhook-timestamp"])
    assert Webhook(SECRET).verify(second.body, second.headers)


def test_a_hanging_receiver_holds_up_no_job_and_no_other(sandbox, client, sql, configure, receiver):
    configure(app="timeout = 60", well="")
    receiver.answer = lambda got: None if got.path == "/app" else (200,)
    with sandbox.working():
        enqueue(client, 100, route="main")
        receiver.wait_for(100, "/well")
        assert statuses(client) == {"succeeded": 100}
        assert len(receiver.wait_for(MOST_AT_ONCE)) == MOST_AT_ONCE
    due = "SELECT FROM orchestrator.deliveries WHERE webhook = 'app' AND due_at <= now()"
    assert sql(f"SELECT count(*) FROM ({due}) due") == [{"count": 100}]  # It handed them back.


def test_a_drain_leaves_a_hanging_receiver(sandbox, client, configure, receiver, monkeypatch):
    monkeypatch.setattr(runtime, "LAST_DELIVERIES", 0.3)
    configure(app="timeout = 60")
    receiver.answer = lambda _: None
    enqueue(client, 1, route="main")
    sandbox.drain(timeout=30)
    assert state(client)["pending"] == 1


def test_a_dead_endpoint_gets_only_probes_until_it_is_back(
    sandbox, client, sql, configure, receiver
):
    receiver.answer = lambda _: (503, {"retry-after": "600"})
    ids = cancelled(client, 300)
    sandbox.drain()
    tried = len(receiver.received)
    assert 5 <= tried < MOST_AT_ONCE + 5
    assert state(client).items() >= {"down": True, "last_error": "HTTP 503"}.items()

    for _ in range(2):  # The probe's own answer puts off the next.
        sandbox.drain()
        sandbox.drain()
        assert len(receiver.received) == tried
        sql("UPDATE orchestrator.webhooks SET probe_at = now()")
        tried += 1
    receiver.answer = lambda _: (200,)
    sandbox.drain()
    assert state(client)["pending"] == tried - 1  # Each was asked to wait.
    sql("UPDATE orchestrator.deliveries SET held_until = NULL")
    sql("UPDATE orchestrator.webhooks SET probe_at = now()")
    sandbox.drain()
    assert sorted(each.job["id"] for each in receiver.received[tried - 1 :]) == sorted(ids)


@pytest.mark.parametrize("refused", [1, 100])
def test_jobs_that_are_always_refused_block_no_other(
    sandbox, client, sql, configure, receiver, refused
):
    receiver.answer = lambda got: (500 if got.job["owner"] == "odd" else 200,)
    cancelled(client, refused, owner="odd")
    sandbox.drain()
    with sandbox.working():
        cancelled(client)
        until(lambda: any(each.job["owner"] != "odd" for each in receiver.received))
    if refused == 1:
        for _ in range(6):
            make_due(sql)
            sandbox.drain()
        assert state(client).items() >= {"down": False, "pending": 1}.items()
        [row] = sql("SELECT tries, due_at > now() + '2 min' AS far FROM orchestrator.deliveries")
        assert row["tries"] >= 7
        assert row["far"]


@pytest.mark.parametrize(
    ("answer", "error"),
    [
        ((200, {}, b"x" * 3_000_000), None),
        ((307, {"location": "/elsewhere"}), "HTTP 307"),
        ((500, {}, b"its own words" * 300_000), "HTTP 500"),
        ((500, {"content-encoding": "its own words"}, b"x"), "the answer cannot be decoded"),
        (None, "no answer within 1 s"),
    ],
    ids=["long", "redirect", "long error", "encoded", "silent"],
)
def test_only_the_status_counts(sandbox, client, configure, receiver, answer, error):
    configure(app="timeout = 1" if answer is None else "")
    receiver.answer = lambda _: answer
    cancelled(client)
    sandbox.drain()
    assert [each.path for each in receiver.received] == ["/app"]
    assert (state(client)["last_error"], state(client)["pending"]) == (error, bool(error))


def test_giving_up_shows_and_can_be_undone(sandbox, cli, client, sql, configure, receiver):
    receiver.answer = lambda _: (404,)
    cancelled(client, 2)
    age(sql, "73 h")
    sandbox.drain()
    [shown] = cli.json("webhooks")
    assert shown.items() >= {"pending": 0, "given_up": 2, "last_error": "HTTP 404"}.items()
    assert cli("webhooks").stdout.splitlines()[1].split()[:4] == ["app", "failing", "0", "2"]
    finding = cli.json("doctor")["checks"][-1]
    assert finding["result"] == "warning"
    assert "failing (HTTP 404)" in finding["detail"]
    assert "did you mean 'app'" in cli("webhooks", "--retry", "ap", code=2).stderr
    receiver.answer = lambda _: (200,)
    assert cli.json("webhooks", "--retry", "app") == {"retried": 2}
    sandbox.drain()
    assert len(receiver.received) == 4
    assert sql("TABLE orchestrator.deliveries") == []


def test_a_backlog_that_nobody_delivers_is_bounded(client, sql, configure, by_hand):
    cancelled(client, 3)
    age(sql, "73 h")
    [fresh] = cancelled(client)
    sql("INSERT INTO orchestrator.deliveries VALUES (%s, 'removed', now(), now())", fresh)
    by_hand.pool.run(webhooks.tidy())
    assert state(client).items() >= {"pending": 1, "given_up": 3}.items()
    sql("UPDATE orchestrator.deliveries SET given_up_at = given_up_at - interval '8 days'")
    by_hand.pool.run(webhooks.tidy())
    assert sql("SELECT webhook FROM orchestrator.deliveries") == [{"webhook": "app"}]


def test_an_ending_that_is_rolled_back_sends_nothing(sandbox, client, configure):
    [job_id] = enqueue(client, 1, route="main")
    with psycopg.connect(sandbox.database_url) as connection:
        connection.execute("SELECT orchestrator.cancel(%s, NULL)", [job_id])
        assert connection.execute("TABLE orchestrator.deliveries").rowcount == 1
        connection.rollback()
    assert state(client)["pending"] == 0


def test_a_job_ends_while_the_outbox_is_locked(sandbox, client, configure, by_hand):
    cancelled(client)
    enqueue(client, 1, route="main")
    with psycopg.connect(sandbox.database_url) as connection:
        connection.execute("SELECT FROM orchestrator.webhooks, orchestrator.deliveries FOR UPDATE")
        by_hand.play(None)
    assert state(client)["pending"] == 2


def test_erasing_a_job_deletes_its_deliveries(client, sql, configure):
    client.erase(*enqueue(client, 1, route="main"))
    cancelled(client, 2, owner="ann")
    client.erase(owner="ann")
    assert sql("TABLE orchestrator.deliveries") == []


def test_retention_waits_for_a_delivery_and_gets_past_it(sandbox, client, sql, configure, by_hand):
    configure("retention = '1h'", app="events = ['cancelled']")
    awaited = cancelled(client, 600)
    [other] = enqueue(client, 1, route="main")
    by_hand.play(None)
    sql("UPDATE orchestrator.generations SET finished_at = finished_at - interval '2 h'")
    assert [by_hand.pool.run(erasure.erase_expired()) for _ in range(4)] == [0, 1, 0, 0]
    with pytest.raises(NotFound):
        client.get(other)
    assert statuses(client) == {"cancelled": len(awaited)}
    with sandbox.working():
        until(lambda: not client.list(limit=1))


def test_apply_shows_changes_and_what_a_removal_drops(client, sql, configure, receiver):
    assert configure(app="timeout = 5", new="events = ['failed']") == [
        "~ webhooks.app: timeout 15.0 -> 5.0",
        f"+ webhooks.new: failed on every route to {receiver.url}/new",
    ]
    assert configure(app="timeout = 5", new="events = ['failed']") == []
    cancelled(client, 3)
    assert configure()[-1] == "! webhooks.app: removing it drops 3 of its deliveries, unsent"
    cancelled(client)
    assert sql("TABLE orchestrator.deliveries") == []


def test_a_running_worker_follows_a_new_url(sandbox, client, configure, receiver):
    with Receiver() as gone:
        configure(url=gone.url, app="")
    with sandbox.working():
        cancelled(client, 10)
        until(lambda: state(client)["down"])
        assert "connection refused" in state(client)["last_error"]
        configure(app="")
        assert len({each.job["id"] for each in receiver.wait_for(10)}) == 10


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"url": "https://ann:hunter2@app.invalid/"}, "must hold no credentials"),
        ({"url": "https://app.invalid/?token=hunter2"}, "must hold no credentials"),
        ({"url": "https://ann:hunter2/x@app.invalid/"}, "host or port is not valid"),
        ({"url": "app.invalid/hook"}, "starts with https://"),
        ({"secret_env": "whsec_hunter2"}, "never the secret itself"),
        ({"events": ["done"]}, "events: Input should be 'succeeded'"),
        ({"events": []}, "events: List should have at least 1"),
        ({"routes": ["mian"]}, "did you mean 'main'"),
        ({"timeout": "5m"}, "timeout: Input should be less than or equal to 60"),
    ],
)
def test_a_bad_entry_is_refused(simulator, change, message):
    entry = {"url": "https://app.invalid/", "secret_env": "HOOK_SECRET"} | change
    lines = "".join(f"{key} = {value!r}\n" for key, value in entry.items())
    with pytest.raises(ConfigError, match=f"webhooks.app: .*{message}") as error:
        simulator.routes(routes("a", extra=f"[webhooks.app]\n{lines}"))
    assert "hunter2" not in str(error.value)


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (" ", "is not set"),
        ("hunter2", "does not start with whsec_"),
        ("whsec_hunter2!é", "is not base64"),
        (f"{SECRET} whsec_hunter22", "too short"),
    ],
)
def test_a_bad_secret_is_named_but_not_quoted(value, message):
    with pytest.raises(ConfigError, match=f"HOOK .*{message}") as error:
        signing.read_keys("HOOK", {"HOOK": value})
    assert "hunter2" not in str(error.value)


def test_the_secret_is_needed_and_appears_nowhere(sandbox, cli, client, configure, receiver):
    receiver.answer = lambda _: (401, {}, f"expected {SECRET}".encode())
    cancelled(client)
    lacking = cli("worker", "--drain", HOOK_SECRET=SECRET[:-20]).stderr
    assert "a secret in HOOK_SECRET is too short" in lacking
    assert receiver.received == []
    assert "1 pending, and no running worker has a secret in HOOK_SECRET" in cli("doctor").stdout
    log = cli("worker", "--drain").stderr
    assert "HTTP 401" in log
    dump = subprocess.check_output([find_binaries() / "pg_dump", sandbox.database_url], text=True)
    assert "HTTP 401" in dump
    assert SECRET[6:26] not in lacking + log + dump
