"""The short cuts that save a job a round trip must not change what happens to it."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import pytest

from orchestrator import NotFound
from orchestrator.db import jobs, leases
from orchestrator.db.link import Link
from orchestrator.db.query import Query
from orchestrator.testing import Reply
from orchestrator.worker.jobs import Jobs
from tests.support.processes import until
from tests.support.samples import routes


def wait_until_listening(sql, channel):
    listeners = """SELECT 1 FROM pg_stat_activity
                   WHERE datname = current_database() AND state = 'idle' AND query LIKE %s"""
    until(lambda: sql(listeners, f"LISTEN%orchestrator_{channel}%"))


@pytest.mark.parametrize(
    ("count", "length", "with_the_claim"),
    [(1, 10, True), (30, 500, True), (1, 5000, False), (30, 3000, False)],
)
def test_only_small_requests_come_with_the_claim(
    sandbox, monkeypatch, count, length, with_the_claim
):
    loads, load_work = [], leases.load_work
    monkeypatch.setattr(leases, "load_work", lambda *args: loads.append(args) or load_work(*args))
    prompts = [f"{number:x<{length}}" for number in range(count)]
    sandbox.client.enqueue_many({"prompt": prompt, "route": "text"} for prompt in prompts)
    sandbox.drain()
    assert sorted(call.prompt for call in sandbox.provider.calls) == sorted(prompts)
    assert (not loads) == with_the_claim


def test_a_cancel_that_overtakes_the_claims_answer_stops_the_call(
    sandbox, client, sql, monkeypatch
):
    run, cancel, heard = Link.run, Jobs.cancel, asyncio.Event()

    async def delay_the_answer(link, *arguments):
        answer = await run(link, *arguments)
        if isinstance(answer, leases.Claimed) and answer.leases:
            client.cancel(answer.leases[0].id)
            await heard.wait()
        return answer

    monkeypatch.setattr(Link, "run", delay_the_answer)
    monkeypatch.setattr(Jobs, "cancel", lambda *args: (cancel(*args), heard.set()))
    with sandbox.working():
        wait_until_listening(sql, "work")
        client.enqueue("a fox", route="text")
        until(heard.is_set)
        monkeypatch.setattr(Link, "run", run)
        client.wait(client.enqueue("a hen", route="text").id, 60)
    assert [call.prompt for call in sandbox.provider.calls] == ["a hen"]


@pytest.mark.parametrize(("text", "is_sent"), [("small", True), ("é" * 5000, False)])
def test_a_waiter_is_sent_its_job_if_that_is_small(
    sandbox, client, sql, monkeypatch, text, is_sent
):
    sandbox.apply(routes("simulated"))
    sandbox.provider.always(Reply(text=text))
    job = client.enqueue("a fox", owner="ann")
    asked, get = [], jobs.get
    monkeypatch.setattr(jobs, "get", lambda *args: asked.append(args) or get(*args))
    with ThreadPoolExecutor(1) as thread:
        waiting = thread.submit(client.wait, job.id, 60, owner="ann")
        until(lambda: sql("TABLE orchestrator.waiters"))
        wait_until_listening(sql, "finished")
        with pytest.raises(NotFound):
            client.wait(job.id, 60, owner="bob")
        asked.clear()
        sandbox.drain()
        waited = waiting.result()
    assert (not asked) == is_sent
    assert waited == client.get(job.id)
    assert waited.outputs[0].text == text
    assert sql("TABLE orchestrator.waiters") == []


def test_statements_are_prepared_on_a_direct_connection(sandbox, client):
    client.enqueue("a fox", route="text")
    client.list()
    [statement] = client._backend.run(Query("SELECT statement FROM pg_prepared_statements", list))
    assert "orchestrator.enqueue_many" in statement
