"""Cancel and retry by filter, the provider switches, and times as people write them."""

import asyncio
import time
from datetime import UTC, datetime, timedelta

import pytest

from orchestrator import AsyncClient, ConfigError, InvalidRequest, NotFound
from orchestrator.cli.times import read_moment
from orchestrator.testing import Reply
from tests.support.samples import enqueue, picture, routes, run, statuses, story


def cancelled(client):
    return {job.prompt for job in client.list(status="cancelled")}


def test_cancel_by_filter_takes_running_and_queued_jobs_that_match(client, by_hand, sql):
    for prompt in ("done", "running", "tried"):
        client.enqueue(prompt, route="text", owner="u")
    done, _, tried = by_hand.claim(3)
    by_hand.end(done)
    by_hand.end(tried, "no_output")
    client.enqueue("image", route="image", owner="u")
    client.enqueue("old", route="text", owner="v")
    client.enqueue("new", route="text", owner="v")
    sql("UPDATE orchestrator.generations SET created_at = '2021-01-01' WHERE prompt = 'old'")
    assert (client.cancel_many(owner="u", dry_run=True), cancelled(client)) == (3, set())
    for wanted, prompt in [
        ({"error_code": "no_output"}, "tried"),
        ({"owner": "u", "route": "text"}, "running"),
        ({"owner": "v", "since": timedelta(hours=2)}, "new"),
        ({"route": "text", "since": datetime(2020, 1, 1, tzinfo=UTC)}, "old"),
    ]:
        before = cancelled(client)
        assert (client.cancel_many(**wanted), cancelled(client) - before) == (1, {prompt})
    assert statuses(client) == {"cancelled": 4, "succeeded": 1, "queued": 1}


def test_cancel_by_filter_misses_none_of_the_jobs_that_workers_are_moving(sandbox, client, sql):
    sandbox.apply(routes("a", route="max_failover = 100"))
    server = sandbox.simulator.provider("a")
    server.always(Reply.error(429, headers={"retry-after": "0"}))
    enqueue(client, 3000)
    with sandbox.working():
        server.wait_for_calls(1)
        assert client.cancel_many(route="main") == 3000
    assert sql("SELECT queued, running FROM orchestrator.queue_depth") == [
        {"queued": 0, "running": 0}
    ]


@pytest.mark.parametrize("action", ["cancel_many", "retry_many"])
@pytest.mark.parametrize(
    ("wanted", "cause"),
    [
        ({}, "name a route"),
        ({"route": "txt"}, "did you mean 'text'"),
        ({"route": None, "owner": "default"}, "unknown route"),
        ({"owner": None}, "owner must be"),
        ({"error_code": "Quota"}, "did you mean 'quota'"),
        ({"since": None}, "since must be"),
        ({"since": datetime(2020, 1, 1)}, "no time zone"),
        ({"since": timedelta.max}, "100 years"),
    ],
)
def test_a_filter_that_is_missing_or_misspelt_selects_nothing(client, action, wanted, cause):
    with pytest.raises(InvalidRequest, match=cause):
        getattr(client, action)(**wanted)


def test_retry_by_filter_buys_each_failed_job_once(sandbox, client, cli):
    sandbox.apply(routes("a", route="max_failover = 0"))
    server = sandbox.simulator.provider("a")
    server.script(Reply.error(400), Reply.error(503), Reply.error(503))
    run(sandbox, "refused")
    failed = [run(sandbox, "down", inputs=[picture()]), run(sandbox, "down too", metadata={"a": 1})]
    client.cancel(client.enqueue("unwanted").id)
    dry = cli("retry", "--route", "main", "--dry-run")
    assert (dry.stdout, dry.stderr, len(client.list())) == ("", "Would retry 3 jobs.\n", 4)
    new = cli("retry", "--error-code", "unavailable", "--since", "1h").stdout.split()
    assert sorted(new) == sorted(client.retry(job.id).id for job in failed)
    assert client.retry_many(error_code="failover_exhausted").jobs == {}
    sandbox.drain()
    assert sorted((job.prompt, len(job.inputs)) for job in client.wait_many(new)) == [
        ("down", 1),
        ("down too", 0),
    ]
    assert len(cli.json("retry", "--owner", "default", "--status", "cancelled")["jobs"]) == 1
    assert statuses(client) == {"failed": 3, "succeeded": 2, "cancelled": 1, "queued": 1}


def test_retry_by_filter_goes_on_past_refusals(sandbox, client, cli):
    enqueue(client, 1, route="image")
    sandbox.apply(routes("a"))
    enqueue(client, 1200)
    assert cli.json("cancel", "--owner", "default") == {"jobs": 1201, "dry_run": False}
    sandbox.apply(routes("a", route="max_queued = 1050"))
    result = client.retry_many(owner="default", status="cancelled")
    assert (len(result.jobs), len(result.refused)) == (1050, 151)
    said = cli("retry", "--owner", "default", "--status", "cancelled", code=1).stderr
    assert all(words in said for words in ("unknown route", "is full", "151 jobs could not"))


@pytest.mark.parametrize("command", ["cancel", "retry"])
def test_a_command_needs_an_id_or_a_filter_and_not_both(client, cli, command):
    job = client.enqueue("x", route="text")
    for arguments in ([], ["--owner", ""], [job.id, "--route", "text"], [job.id, "--dry-run"]):
        cli(command, *arguments, code=2)
    assert statuses(client) == {"queued": 1}


def test_a_disabled_provider_gets_no_call_through_apply_until_enabled(sandbox, client, cli):
    sandbox.apply(routes("a", "b, tier = 1"))
    cli("disable", "a")
    sandbox.apply(routes("a", "b, tier = 1", a="timeout = 9"))
    assert story(run(sandbox)) == [("b", "succeeded")]
    assert "`orchestrator enable a` undoes that" in cli("status").stdout
    cli("enable", "a")
    assert story(run(sandbox)) == [("a", "succeeded")]
    sandbox.apply(routes("a", a="enabled = false"))
    with pytest.raises(ConfigError, match="in the routes file"):
        client.enable_provider("a")
    with pytest.raises(NotFound, match="did you mean 'a'"):
        client.reset_provider("A")


@pytest.mark.parametrize("how", ["disable", "entry"])
def test_a_disabled_provider_gets_no_probe_and_no_stale_offer(sandbox, client, by_hand, sql, how):
    sandbox.apply(routes("a"))
    enqueue(client, 2)
    by_hand.play("quota")
    sql("UPDATE orchestrator.circuits SET probe_at = now() WHERE probe_at IS NOT NULL")
    stale = by_hand.offers()
    if how == "disable":
        client.disable_provider("a")
    else:
        sandbox.apply(routes("a", a="enabled = false"))
    assert by_hand.claim() == by_hand.claim(offers=stale) == []


@pytest.mark.parametrize("failure", [{"code": "quota"}, {"code": "rate_limited", "wait": 600}])
def test_reset_closes_breakers_and_ends_pauses(sandbox, client, cli, by_hand, failure):
    enqueue(client, 5, route="text")
    first, late = by_hand.claim(2)
    by_hand.end(first, **failure)
    assert by_hand.claim(5) == []
    cli("reset", "simulated")
    by_hand.end(late, "quota")  # It began before the reset.
    assert len(by_hand.claim(5)) == 5


def test_the_async_client_has_the_same_actions(sandbox):
    async def act():
        async with AsyncClient(sandbox.database_url, sandbox.storage_url) as client:
            await client.set_limits("u", max_queued=1)
            await client.enqueue("x", route="text", owner="u")
            return await client.cancel_many(owner="u"), (await client.erase(owner="u")).jobs

    assert asyncio.run(act()) == (1, 1)


@pytest.fixture
def in_berlin(monkeypatch):
    with monkeypatch.context() as patched:
        patched.setenv("TZ", "CET-1")
        time.tzset()
        yield
    time.tzset()


@pytest.mark.parametrize(
    "text",
    [
        *("2031-03-04T08:30:00Z", "2031-03-04 09:30", "2031-03-04 10:30+02:00", "2031/03/04 9:30"),
        *("04.03.2031 09:30", "4 Mar 2031 9:30 am", "March 4, 2031 08:30 UTC", "2031-3-4 9:30"),
        *("2031-03-04 10:30 UTC+2", "Tue, 04 Mar 2031 03:30:00 -0500", " 04-MAR-2031 09:30:00 "),
    ],
)
def test_a_time_means_the_same_however_it_is_spelt(in_berlin, text):
    assert read_moment("start_at", text) == datetime(2031, 3, 4, 8, 30, tzinfo=UTC)


@pytest.mark.parametrize("text", ["90m", "1h30m", "in 1.5 Hours", "+5400s", "1 hr 30 min"])
def test_a_span_means_the_same_however_it_is_spelt(text):
    assert read_moment("start_at", text) == timedelta(minutes=90)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("03/04/2031 09:30", "its day or its month first"),
        ("04/03/31", "no year"),
        ("09:30", "no year"),
        ("46390.375", "no year"),
        ("March 2031", "lacks a part"),
        ("2031-03-04 09:30 IST", "not unique"),
        ("2031-13-04", "not a date"),
        ("2031/13/04", "not a date"),
        ("5m ago", "no year"),
    ],
)
def test_a_time_that_is_unclear_is_refused(text, cause):
    with pytest.raises(InvalidRequest, match=cause):
        read_moment("start_at", text)


def test_a_start_comes_from_a_flag_or_a_column(client, cli):
    day = datetime.now(UTC).replace(day=1, hour=9, minute=0, second=0, microsecond=0)
    day = (day + timedelta(days=45)).replace(day=25)
    table = f"Prompt;Start at\na;{day:%d/%m/%Y %H:%M}\nb;{day:%m/%d/%Y %I:%M %p}\nc;\n"
    ids = cli(
        "enqueue", "--file", "-", "--route", "text", "--start-at", "10m", input=table, TZ="UTC"
    )
    first, second, third = map(client.get, ids.stdout.split())
    assert first.start_at == second.start_at == day
    assert third.start_at - third.created_at == timedelta(minutes=10)
    assert "Waiting     it is scheduled for" in cli("show", first.id).stdout
    waiting = client.enqueue_many([{"prompt": "x", "route": "text"}] * 3)[-1]
    assert "(about 2 jobs ahead of it)" in cli("show", waiting.id).stdout
