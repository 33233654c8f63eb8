"""Workers, clients and servers whose wall clock is an hour off. The test's own is right."""

import os
import re
import signal
import subprocess
import sys
import time
from datetime import UTC, datetime, timedelta
from email.utils import formatdate

import httpx
import pytest
from standardwebhooks import Webhook

from orchestrator.domain import clock
from orchestrator.providers import http as wire
from orchestrator.testing import Gate, Reply
from tests.environments import flows
from tests.environments.flows import JOBS, SECRET, TEXT
from tests.environments.programs import tidy_after_wrong_clock, wrong_clock
from tests.support.dashboard import Visitor
from tests.support.processes import until
from tests.support.receiver import Receiver
from tests.support.s3 import free_port
from tests.support.samples import picture, routes, story

HOUR = 3600
# Far more than any test takes, and far less than an hour.
A_WHILE = timedelta(minutes=10)
BACKEND = """
import sys, time
from orchestrator import Client
from tests.support.samples import picture

# A new client for each, so that neither learns of the store's clock from the other.
print(time.time(), Client().url(Client().get(sys.argv[1]).outputs[0], expires=600))
print(Client().enqueue("an edit", route="image", inputs=[picture()]).id)
"""


@pytest.fixture(params=[HOUR, -HOUR], ids=["ahead", "behind"])
def skew(request):
    return request.param


@pytest.fixture
def off(skew, bare_cli):
    yield wrong_clock(skew)
    for process in bare_cli._started:
        tidy_after_wrong_clock(process.popen.pid)


def is_recent(moment):
    return abs(datetime.now(UTC) - moment) < A_WHILE


def test_a_worker_keeps_the_databases_time(sandbox, client, cli, sql, off):
    a, b = (sandbox.simulator.provider(name) for name in "ab")
    port = free_port()
    with Receiver() as receiver:
        hook = flows.webhook_entry(receiver)
        sandbox.apply(routes("a", "b, tier = 1", route="deadline = '20min'", extra=hook))
        later = client.enqueue("later", start_at=timedelta(minutes=30))
        cli.worker("--metrics-port", port, HOOK_SECRET=SECRET, **off)

        # Its second round follows a back-off.
        a.script(Reply.error(500))
        b.script(Reply.error(500))
        job = client.wait(client.enqueue("soon", start_at=timedelta(seconds=0.5)).id, 60)
        assert [outcome for _, outcome in story(job)] == ["unavailable"] * 2 + ["succeeded"]
        assert job.start_at <= job.attempts[0].started_at and is_recent(job.finished_at)
        assert all(0 <= attempt.latency_ms < 600_000 for attempt in job.attempts)
        [message] = receiver.wait_for(1)
        assert Webhook(SECRET).verify(message.body, message.headers)["data"]["id"] == job.id
    metrics = httpx.get(f"http://127.0.0.1:{port}/metrics").text
    assert 0.4 < float(re.search(r"queue_wait_seconds_sum\S* (\S+)", metrics)[1]) < 600

    # A breaker opens, and a probe closes it.
    a.script(Reply.error(429, "insufficient_quota"))
    assert story(client.wait(client.enqueue("opens").id, 60))[0] == ("a", "quota")
    [breaker] = sql("SELECT * FROM orchestrator.breakers WHERE state <> 'closed'")
    assert is_recent(breaker["probe_at"])
    sql("UPDATE orchestrator.circuits SET probe_at = now() WHERE probe_at IS NOT NULL")
    until(lambda: story(client.wait(client.enqueue("probes").id, 60)) == [("a", "succeeded")])

    until_then = time.time() + 300
    a.script(Reply.error(429, headers={"retry-after": formatdate(until_then, usegmt=True)}))
    client.enqueue("is told to wait")
    [pause] = until(lambda: sql("SELECT * FROM orchestrator.breakers WHERE state = 'paused'"))
    assert abs(pause["paused_until"].timestamp() - until_then) < 100
    assert client.get(later.id).attempts == []


def test_leases_between_workers_that_are_two_hours_apart(sandbox, client, cli, sql, skew, off):
    sandbox.provider.script(Reply(gate=Gate()))
    holder = cli.worker("--lease", 4, **off)
    job = client.enqueue("a fox", route="text")
    sandbox.provider.wait_for_calls(1)
    cli.worker("--lease", 4, **wrong_clock(-skew))
    [lease] = sql("SELECT token, now() + duration AS whole_period FROM orchestrator.leases")
    until(lambda: sql("SELECT 1 WHERE now() > %s", lease["whole_period"]))
    [held] = sql("SELECT token, expires_at FROM orchestrator.leases")
    assert held["token"] == lease["token"] and is_recent(held["expires_at"])
    holder.signal(signal.SIGKILL)
    assert [end for _, end in story(client.wait(job.id, 60))] == ["worker_lost", "succeeded"]


def test_a_server_and_the_commands(sandbox, client, cli, skew, off):
    gate, (_, url) = Gate(), cli.serve(**off)
    key, on_time = client.create_key(admin=True), client.enqueue("first", route="image")
    with flows.http_client(url, key) as http, Visitor(url) as visitor:
        job = http.post(JOBS, json={"prompt": "second", "route": "text"}).json()
        cli("enqueue", "third", "--route", "text", "--start-at", "30min", **off)
        client.cancel(client.enqueue("fourth", route="text").id)
        listed = client.list()
        assert [each.prompt for each in listed] == ["fourth", "third", "second", "first"]
        assert all(is_recent(each.created_at) for each in listed)
        assert is_recent(listed[1].start_at - timedelta(minutes=30))
        assert re.search(r"^image +1 +0 +\d[\d.]* ?m?s\b", cli("status", **off).stdout, re.M)
        side = "ahead of" if skew > 0 else "behind"
        assert f"3,600 s {side} the database's" in cli("doctor", **off).stdout

        sandbox.provider.always(Reply(text=TEXT, stream_gate=gate))
        with sandbox.working():
            assert flows.streamed_text(http, job["id"], on_text=gate.open) == TEXT
            assert flows.streamed_chat(http, "text") == TEXT
            client.wait(on_time.id, 60)
        visitor.log_in(key.secret)
        ages = re.findall(r">(\d+) (\w+) ago", visitor.page("/jobs"))
        assert ages and all(unit == "s" or int(number) < 10 for number, unit in ages)

        # A link to a directory's object, which another server may be asked for.
        link = http.get(f"{JOBS}/{on_time.id}/outputs/0/link", params={"expires": 300}).json()
        assert is_recent(datetime.fromisoformat(link["expires_at"]))
        assert httpx.get(link["url"]).status_code == 200


def test_s3_takes_their_requests_and_their_links(s3, s3_sandbox, bare_cli, skew, off):
    if not s3.is_real:
        pytest.skip("moto checks no signature")
    client, bare_cli.env = s3_sandbox.client, s3_sandbox.env
    s3_sandbox.provider.always(Reply(images=[picture("blue")]))
    worker = bare_cli.worker(**off)
    job = client.wait(client.enqueue("a fox", route="image").id, 60)
    env = os.environ | s3_sandbox.env | off
    said = subprocess.check_output([sys.executable, "-c", BACKEND, job.id], env=env, text=True)
    its_time, url, edit = said.split()
    assert is_recent(datetime.fromtimestamp(float(its_time) - skew, UTC))
    assert httpx.get(url).content == picture("blue")
    assert story(client.wait(edit, 60)) == [("simulated", "succeeded")]
    assert not [line for line in worker.lines if "retrying" in line]


def test_a_date_to_retry_at_is_read_by_its_senders_clock():
    sent_at = time.time() - HOUR
    dates = {"date": formatdate(sent_at), "retry-after": formatdate(sent_at + 30)}
    assert wire.Reply(429, dates, b"").named_wait() == 30


def test_a_clock_that_is_set_while_a_client_runs_is_noticed(client, monkeypatch):
    right = time.time
    with monkeypatch.context() as patch:
        client.list()
        patch.setattr(time, "time", lambda: right() + HOUR)
        client.list()
        assert abs(clock.timestamp() - right()) < A_WHILE.total_seconds()
    client.list()
    assert clock.offset() == 0
