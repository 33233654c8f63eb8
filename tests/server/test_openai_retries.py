"""Retries and hang-ups in OpenAI's protocol."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from urllib.parse import urlsplit

import httpx
import openai
import psycopg
import pytest

from orchestrator.testing import Gate, Reply
from tests.support.processes import until
from tests.support.samples import statuses, story
from tests.support.served import Served

HELLO = [{"role": "user", "content": "Hello"}]
TEXT = "One two three four five six seven eight nine ten eleven twelve."


@contextmanager
def request_on_the_wire(ai, headers="", **more):
    """A chat request, which is hung up on at the end."""
    body = json.dumps({"model": "text", "messages": HELLO, **more})
    head = f"Authorization: Bearer {ai.api_key}\r\n{headers}Content-Length: {len(body)}"
    with socket.create_connection(("127.0.0.1", urlsplit(str(ai.base_url)).port)) as wire:
        wire.sendall(
            f"POST /v1/chat/completions HTTP/1.1\r\nHost: x\r\n{head}\r\n\r\n{body}".encode()
        )
        yield


def as_a_retry(ai, count=1):
    headers = {"x-stainless-retry-count": str(count)}
    return ai.chat.completions.create(model="text", messages=HELLO, extra_headers=headers)


def test_the_clients_own_retry_after_a_timeout_buys_nothing(ai, sandbox, client, sql, working):
    sandbox.provider.always(Reply(text=TEXT, gate=(gate := Gate())))
    impatient = ai.with_options(timeout=2, max_retries=20)
    with ThreadPoolExecutor(1) as thread:
        asking = thread.submit(impatient.chat.completions.create, model="text", messages=HELLO)
        sandbox.provider.wait_for_calls(1)
        until(lambda: sql("SELECT 1 FROM orchestrator.unanswered WHERE retries > 0"))
        gate.open()
        assert asking.result().choices[0].message.content == TEXT
    assert len(sandbox.provider.calls) == 1


def test_equal_requests_each_keep_their_own_job(ai, sandbox, client, sql, working):
    sandbox.provider.always(Reply(gate=(gate := Gate())))
    with ExitStack() as stack:
        for _ in range(3):
            stack.enter_context(request_on_the_wire(ai))
        sandbox.provider.wait_for_calls(3)
    gate.open()
    with ThreadPoolExecutor(3) as threads:
        answers = list(threads.map(as_a_retry, [ai] * 3))
    assert {answer.id for answer in answers} == {job.id for job in client.list()}
    assert len(sandbox.provider.calls) == 3

    # Those were answered, so this is the retry of a request that never arrived.
    until(lambda: not sql("SELECT 1 FROM orchestrator.unanswered"))
    assert as_a_retry(ai).id not in {answer.id for answer in answers}


def test_a_retry_waits_for_a_hang_up_that_is_being_recorded(ai, sandbox, client, sql, working):
    sandbox.provider.always(Reply(gate=(gate := Gate())))
    blocked = """SELECT 1 FROM pg_stat_activity
                 WHERE datname = current_database() AND wait_event = 'transactionid'"""
    with request_on_the_wire(ai), ThreadPoolExecutor(1) as thread:
        sandbox.provider.wait_for_calls(1)
        with psycopg.connect(sandbox.database_url) as hanging_up:
            hanging_up.execute("UPDATE orchestrator.unanswered SET left_at = now()")
            retry = thread.submit(as_a_retry, ai)
            until(lambda: sql(blocked) or len(client.list()) > 1)
        until(lambda: sql("SELECT 1 FROM orchestrator.unanswered WHERE retries > 0"))
        gate.open()
        assert [retry.result().id] == [job.id for job in client.list()]


@pytest.mark.parametrize("first_try", ["refused", "cancelled"])
def test_a_retry_with_no_job_takes_none_from_a_caller_that_waits(
    ai, sandbox, client, sql, first_try
):
    with request_on_the_wire(ai):
        [awaited] = until(client.list)
        if first_try == "refused":
            client.set_limits("ann", max_queued=1)
            with pytest.raises(openai.RateLimitError):
                as_a_retry(ai.with_options(max_retries=0), 0)
            client.set_limits("ann", max_queued=None)
        else:
            with request_on_the_wire(ai):
                until(lambda: len(client.list()) == 2)
            until(lambda: client.list(status="cancelled"))
        sandbox.provider.script(Reply(gate=Gate()))
        with sandbox.working():
            sandbox.provider.wait_for_calls(1)
            assert as_a_retry(ai).id != awaited.id


def test_a_retry_gets_its_own_job_and_not_one_left_long_ago(ai, sandbox, client, sql, working):
    sandbox.provider.always(Reply(gate=(gate := Gate())))
    for count in (1, 2):
        sql("UPDATE orchestrator.unanswered SET left_at = left_at - interval '6 min'")
        with request_on_the_wire(ai):
            sandbox.provider.wait_for_calls(count)
        until(lambda: not sql("SELECT 1 FROM orchestrator.unanswered WHERE left_at IS NULL"))
    new, old = client.list()
    gate.open()
    assert as_a_retry(ai).id == new.id
    assert as_a_retry(ai).id != old.id


def test_a_hang_up_during_an_outage_cancels_afterwards(cli, client, sql, database_proxy):
    key = client.create_key(admin=True).secret
    _, url = cli.serve()
    with request_on_the_wire(openai.OpenAI(base_url=f"{url}/v1", api_key=key)):
        [job] = until(client.list)
        until(lambda: sql("SELECT 1 FROM orchestrator.waiters"))
        database_proxy.cut()
    assert httpx.get(f"{url}/readyz").status_code == 503
    database_proxy.mend()
    assert client.wait(job.id, 60).status == "cancelled"


def test_a_retry_takes_no_job_of_another_key(ai, served, sandbox, working):
    sandbox.provider.script(Reply(gate=Gate()))
    with request_on_the_wire(ai):
        sandbox.provider.wait_for_calls(1)
    as_a_retry(ai.with_options(api_key=served.key("ann")))
    assert len(sandbox.provider.calls) == 2


@pytest.mark.parametrize("stream", [False, True])
def test_a_hang_up_cancels_a_job_that_has_not_started(ai, client, stream):
    with request_on_the_wire(ai, stream=stream):
        [job] = until(client.list)
    assert client.wait(job.id, 60).status == "cancelled"


def test_a_repeat_with_its_key_revives_what_a_hang_up_cancelled(ai, sandbox, client):
    with request_on_the_wire(ai, "Idempotency-Key: k\r\n"):
        [job] = until(client.list)
    client.wait(job.id, 60)
    key = {"idempotency-key": "k"}
    with sandbox.working():
        answers = [
            ai.chat.completions.create(model="text", messages=HELLO, extra_headers=key)
            for _ in range(2)
        ]
    assert answers[0] == answers[1]
    assert story(client.get(answers[0].id)) == [("simulated", "succeeded")]
    with pytest.raises(openai.ConflictError):
        ai.chat.completions.create(model="text", messages=HELLO, n=2, extra_headers=key)


def test_a_late_hang_up_spares_the_job_that_a_retry_waits_for(ai, sandbox, client, sql):
    with ThreadPoolExecutor(1) as thread:
        with request_on_the_wire(ai):
            until(client.list)
            retry = thread.submit(as_a_retry, ai)
            until(lambda: sql("SELECT 1 FROM orchestrator.unanswered WHERE retries > 0"))
        until(
            lambda: sql(
                "SELECT 1 FROM pg_stat_activity WHERE query LIKE 'SELECT orchestrator.give_up_on%'"
            )
        )
        sandbox.drain()
        assert [retry.result().id] == [job.id for job in client.list()]


def test_a_retry_outlives_the_server(sandbox, cli, client, working):
    sandbox.provider.always(Reply(text=TEXT, gate=(gate := Gate())))
    first, url = cli.serve()
    with (
        openai.OpenAI(
            base_url=f"{url}/v1", api_key=client.create_key(admin=True).secret, max_retries=20
        ) as ai,
        ThreadPoolExecutor(1) as thread,
    ):
        asking = thread.submit(ai.chat.completions.create, model="text", messages=HELLO)
        sandbox.provider.wait_for_calls(1)
        first.popen.kill()
        first.exit_code()
        gate.open()
        cli.serve("--port", urlsplit(url).port)
        assert asking.result().choices[0].message.content == TEXT
    assert len(sandbox.provider.calls) == 1


def test_a_request_that_outlasts_a_stop_is_told_to_ask_again(sandbox, client):
    with ThreadPoolExecutor(1) as thread:
        with Served(sandbox) as served:
            ai = openai.OpenAI(base_url=f"{served.url}/v1", api_key=served.key(), max_retries=0)
            asking = thread.submit(ai.chat.completions.create, model="text", messages=HELLO)
            until(client.list)
        assert (asking.exception().status_code, asking.exception().code) == (503, "unavailable")
    assert statuses(client) == {"queued": 1}
