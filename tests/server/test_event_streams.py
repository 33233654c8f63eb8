"""Server-sent events."""

import asyncio
import json
import signal
from contextlib import AsyncExitStack, suppress
from datetime import timedelta

import aiohttp
import httpx
from httpx_sse import connect_sse
from hypothesis import given
from hypothesis import strategies as st

from orchestrator.domain.event import Event
from orchestrator.domain.generation import Generation
from orchestrator.server.resumption import Resumption
from orchestrator.testing import Gate, Reply
from tests.support.processes import until
from tests.support.samples import enqueue

TEXT = "One 🦊 two\n\nthree\r\nevent: finished\n five six seven eight nine ten eleven twelve."


def events(http, job_id, last_id=""):
    path, headers = f"/v1/generations/{job_id}/events", {"last-event-id": last_id}
    with connect_sse(http, "GET", path, headers=headers) as source:
        yield from (event for event in source.iter_sse() if event.data)


def shown(heard):
    """What a reader has of each output after these events."""
    texts = {}
    for event in heard:
        if event["type"] == "restart":
            texts = {}
        elif event["type"] == "text":
            texts[event["index"]] = texts.get(event["index"], "") + event["text"]
    return texts


def up_to_text(stream):
    heard = [next(stream)]
    while heard[-1].event != "text":
        heard.append(next(stream))
    stream.close()
    return heard


def test_a_reader_goes_on_where_it_stopped(served, sandbox, client):
    sandbox.provider.always(Reply(text=TEXT, stream_gate=(gate := Gate())))
    job, http = client.enqueue("x", route="text", owner="ann"), served.http("ann")
    with sandbox.working():
        before = up_to_text(events(http, job.id))
        gate.open()
        after = list(events(http, job.id, before[-1].id))

    assert {event.event for event in after} == {"text", "finished"}
    assert shown(event.json() for event in before + after) == {0: TEXT}
    assert after[-1].json()["job"] == http.get(f"/v1/generations/{job.id}").json()
    path = f"/v1/generations/{job.id}/events"
    assert http.get(path, headers={"last-event-id": after[-1].id}).status_code == 204
    assert http.get(path, headers={"last-event-id": "1-x"}).status_code == 400


def test_a_reader_that_missed_a_failover_is_told_to_restart(served, sandbox, client):
    gate = Gate()
    sandbox.provider.script(Reply(text=TEXT, stream_gate=gate, hang_up="quietly"))
    sandbox.provider.always(Reply(text="Another."))
    job, http = client.enqueue("x", route="text"), served.http()
    with sandbox.working():
        before = up_to_text(events(http, job.id))
        gate.open()
        client.wait(job.id, 60)
    after = list(events(http, job.id, before[-1].id))
    assert [event.event for event in after] == ["restart", "started", "text", "finished"]
    assert shown(event.json() for event in before + after) == {0: "Another."}


def test_an_erased_job_ends_its_stream(served, sandbox, client, sql):
    job = client.enqueue("x", route="text")
    with served.http().stream("GET", f"/v1/generations/{job.id}/events") as response:
        until(lambda: sql("SELECT 1 FROM orchestrator.watchers"))
        sql("DELETE FROM orchestrator.waiters")
        # In one transaction, so that it is never seen cancelled.
        sql(
            f"SELECT orchestrator.cancel('{job.id}', NULL), orchestrator.erase_jobs('{{{job.id}}}')"
        )
        said = response.read().decode()
    assert "event: error" in said and "not_found" in said


PIECES = st.lists(st.tuples(st.integers(0, 1), st.text("ab🦊", min_size=1, max_size=3)), max_size=6)


def telling(attempt, pieces):
    texts = (Event(type="text", attempt=attempt, index=i, text=text) for i, text in pieces)
    return [Event(type="started", attempt=attempt), *texts]


@given(PIECES, PIECES, st.sampled_from([1, 2]), st.booleans(), st.data())
def test_any_break_leaves_the_reader_with_the_jobs_text(earlier, pieces, attempt, goes_on, data):
    """The text after the break may go on, or be another under the same number or the next."""
    final = earlier + pieces if goes_on else pieces
    finished = Event(type="finished", job=Generation.model_construct(status="succeeded"))
    first = Resumption("")
    before = [pair for event in telling(1, earlier) for pair in first.pass_on(event)]
    before = before[: data.draw(st.integers(1, len(before)))]

    second = Resumption(before[-1][0])
    after = [
        pair for event in [*telling(attempt, final), finished] for pair in second.pass_on(event)
    ]

    assert shown(vars(e) for _, e in before + after) == shown(map(vars, telling(attempt, final)))
    if goes_on and attempt == 1:
        assert "restart" not in [event.type for _, event in after]


def test_a_thousand_streams_share_a_few_connections(sandbox, cli, client, sql):
    ids = enqueue(client, 1000, route="text")
    headers = {"authorization": f"Bearer {client.create_key(admin=True).secret}"}
    _, url = cli.serve(PGAPPNAME="served")

    async def follow_all():
        connector = aiohttp.TCPConnector(limit=0)
        async with AsyncExitStack() as stack:
            http = await stack.enter_async_context(
                aiohttp.ClientSession(url, headers=headers, connector=connector)
            )
            streams = await asyncio.gather(*(http.get(f"/v1/generations/{i}/events") for i in ids))
            until(lambda: len(sql("SELECT 1 FROM orchestrator.watchers")) == len(ids))
            held = sql("SELECT 1 FROM pg_stat_activity WHERE application_name = 'served'")
            cli.worker()
            return len(held), await asyncio.gather(*(stream.text() for stream in streams))

    connections, said = asyncio.run(follow_all())
    assert 0 < connections <= 9
    last = [json.loads(text.rpartition("data: ")[2])["job"] for text in said]
    assert [(job["id"], job["status"]) for job in last] == [(i, "succeeded") for i in ids]


def test_a_stop_ends_streams_and_finishes_other_requests(sandbox, cli, client):
    sandbox.provider.always(Reply(text=TEXT, stream_gate=(gate := Gate())))
    waiting = client.enqueue("x", route="text", start_at=timedelta(days=1))
    server, url = cli.serve()
    headers = {"authorization": f"Bearer {client.create_key(admin=True).secret}"}
    chat = {"messages": [{"role": "user", "content": "x"}], "stream": True}
    with (
        sandbox.working(),
        httpx.Client(base_url=url, headers=headers, timeout=60) as http,
        http.stream("GET", f"/v1/generations/{waiting.id}/events") as idle,
        http.stream("POST", "/v1/chat/completions", json=chat) as talking,
    ):
        server.signal(signal.SIGTERM)
        with suppress(httpx.RemoteProtocolError):
            idle.read()
        gate.open()
        assert talking.read().endswith(b"data: [DONE]\n\n")
    assert server.exit_code() == 0
    assert "Traceback" not in "".join(server.lines)
