"""Back-pressure, owners' limits, and caps that hold across crashes."""

import math
import random
import signal
from collections import Counter
from decimal import Decimal

import psycopg
import pytest

from orchestrator import InvalidRequest, QueueFull, Stalled
from orchestrator.db import leases
from orchestrator.testing import Gate, Reply
from tests.support.samples import enqueue, owner_entry, picture, routes, statuses, stored_files

CALL_SECONDS = 0.1


def limits(client, owner):
    found = client.limits(owner)
    return found.max_running, found.max_queued, found.daily_budget


@pytest.mark.parametrize(
    ("entry", "whose"),
    [
        ({"route": "max_queued = 3"}, "route 'main'"),
        ({"extra": owner_entry(max_queued=3)}, "owner 'default'"),
    ],
)
def test_a_full_queue_refuses_until_a_job_leaves_it(sandbox, client, by_hand, entry, whose):
    sandbox.apply(routes("a", **entry))
    first = client.enqueue("x", key="k")
    sandbox.apply(routes("a, weight = 2", **entry))  # Jobs of the older route count too.
    enqueue(client, 2)
    for make_room in (by_hand.claim, lambda: client.cancel(client.list(status="queued")[0].id)):
        with pytest.raises(QueueFull, match=f"{whose} is full: its max_queued is 3$"):
            client.enqueue("one more", inputs=[picture()])
        assert client.enqueue("x", key="k").id == first.id
        make_room()
        client.enqueue("one more")
    assert (statuses(client)["queued"], stored_files(sandbox)) == (3, [])


def test_a_batch_fits_whole_or_not_at_all(sandbox, client):
    sandbox.apply(routes("a", extra=owner_entry(max_queued=3)))
    enqueue(client, 1, owner="a")
    with pytest.raises(QueueFull, match=r"request 3: .* has room for only 2") as refusal:
        client.enqueue_many({"prompt": "x", "owner": owner} for owner in "abaaba")
    assert (list(refusal.value.problems), len(client.list())) == ([3, 5], 1)
    client.enqueue_many({"prompt": "x", "owner": "a", "key": key} for key in "1212")
    assert len(client.list(owner="a")) == 3


@pytest.mark.parametrize("isolation", ["READ COMMITTED", "REPEATABLE READ", "SERIALIZABLE"])
def test_a_full_queue_leaves_the_callers_transaction_usable(sandbox, client, sql, isolation):
    sandbox.apply(routes("a", route="max_queued = 500"))
    with psycopg.connect(sandbox.database_url) as connection:
        connection.execute(f"SET TRANSACTION ISOLATION LEVEL {isolation}")
        connection.execute("SELECT orchestrator.enqueue('main', 'x') FROM generate_series(1, 500)")
        with pytest.raises(QueueFull):
            client.enqueue("x", connection=connection)
        client.enqueue("an open transaction holds up nobody, and is not counted")
    assert sql("SELECT queued FROM orchestrator.queue_depth") == [{"queued": 501}]
    with pytest.raises(psycopg.errors.ConfigurationLimitExceeded, match="is full"):
        sql("SELECT orchestrator.enqueue('main', 'x')")
    with pytest.raises(QueueFull):
        client.enqueue("x")
    assert len(sql("SELECT * FROM orchestrator.depths")) < 250  # They are added up on the way.


def test_a_full_queue_is_one_line_and_exit_1(sandbox, cli):
    sandbox.apply(routes("a", route="max_queued = 1"))
    refused = cli("enqueue", "--file", "-", input="one\ntwo\n", code=1)
    assert "line 2: the queue of the route 'main' has room for only 1" in refused.stderr
    dry = cli("enqueue", "--file", "-", "--dry-run", input="one\ntwo\n", code=1)
    assert dry.stdout.startswith("2 jobs. Cost: ")
    assert "it would be refused now" in dry.stderr
    cli("enqueue", "one")
    assert len(cli("enqueue", "two", code=1).stderr.splitlines()) == 1


def test_set_limits_outlasts_apply_and_changes_only_what_it_names(sandbox, client):
    entries = owner_entry(max_running=5, daily_budget=2) + owner_entry("vip", max_running=50)
    sandbox.apply(routes("a, cost = 1", extra=entries))
    client.set_limits("u", max_queued=7)
    client.set_limits("u", daily_budget=0.1)
    assert sandbox.apply(routes("a, cost = 1", extra=entries)) == []
    assert limits(client, "u") == (5, 7, Decimal("0.1"))
    assert (limits(client, "vip"), limits(client, "v")) == ((50, None, None), (5, None, 2))
    client.set_limits("u", max_running=math.inf, daily_budget=None)
    client.set_limits("default", max_running=9)
    assert [limits(client, owner)[0] for owner in ("u", "v", "vip")] == [None, 9, 50]
    sandbox.apply(routes("a, cost = 1"))
    assert limits(client, "u") == (None, 7, None)


@pytest.mark.parametrize(
    "limit",
    [
        *({"max_running": value} for value in (-1, 1.5, True, "many", 10**10, math.nan)),
        *({"daily_budget": value} for value in (-0.01, "1,50", -math.inf, "", [])),
    ],
)
def test_a_bad_limit_is_refused(client, limit):
    with pytest.raises(InvalidRequest, match=f"{next(iter(limit))} must be"):
        client.set_limits("u", **limit)
    assert limits(client, "u") == (None, None, None)


@pytest.mark.parametrize("how", ["own", "default", "apply"])
def test_a_raised_limit_frees_waiting_jobs_at_once(sandbox, client, by_hand, how):
    sandbox.apply(routes("a", extra=owner_entry(max_running=0)))
    enqueue(client, 3, owner="u")
    with pytest.raises(Stalled, match="max_running is 0"):
        sandbox.drain()
    if how == "apply":
        sandbox.apply(routes("a", extra=owner_entry(max_running=2)))
    else:
        client.set_limits("u" if how == "own" else "default", max_running=2)
    assert len(by_hand.claim(5)) == 2


def test_apply_shows_the_limits_that_an_entry_lifts_or_cannot_change(sandbox, client, sql):
    sandbox.apply(routes("a, cost = 1"))
    client.set_limits("vip", daily_budget=Decimal(10) / 30)
    assert sandbox.apply(routes("a, cost = 1", extra=owner_entry("vip", max_running=50))) == [
        "+ owners.vip: max_running 50, max_queued unset, daily_budget unset",
        "! owners.vip: what `orchestrator limits` or set_limits has set still wins",
    ]
    assert sql("SELECT owner, daily_budget FROM orchestrator.overrides") == [
        {"owner": "vip", "daily_budget": Decimal("0.333333333333")}
    ]


def test_the_limits_command_shows_and_sets(sandbox, cli):
    sandbox.apply(routes("a, cost = 1", extra=owner_entry(max_running=5, max_queued=6)))
    cli("enqueue", "x", "--owner", "u")
    cli("limits", "u", "--max-running", "Unlimited", "--daily-budget", "$2.5", "--max-queued", 1)
    assert cli.json("limits", "u", "--max-queued", "file") == {
        "owner": "u",
        "max_running": None,
        "max_queued": 6,
        "daily_budget": "2.50",
        "overridden": ["daily_budget", "max_running"],
        "running": 0,
        "queued": 1,
        "spent_today": "0.00",
        "reserved": "0.00",
    }
    assert "max_running   unlimited" in cli("limits", "u").stdout
    assert "must be a whole number" in cli("limits", "u", "--max-queued", "x", code=2).stderr


def test_a_cancelled_call_keeps_its_slot_until_its_worker_hangs_up_or_dies(sandbox, by_hand, sql):
    sandbox.apply(routes("a", a="max_concurrency = 1"))
    enqueue(sandbox.client, 3)
    [first] = by_hand.claim()
    sandbox.client.cancel(first.id)
    assert by_hand.claim() == []
    by_hand.pool.run(leases.hung_up([first.id]))
    [second] = by_hand.claim()
    sandbox.client.cancel(second.id)
    assert by_hand.claim() == []
    sql("UPDATE orchestrator.hangups SET expires_at = now()")
    assert len(by_hand.claim()) == 1


def test_a_worker_frees_the_slot_of_a_cancelled_call(sandbox, client):
    sandbox.apply(routes("a", a="max_concurrency = 1"))
    server = sandbox.simulator.provider("a")
    server.script(Reply(gate=Gate()))
    first, second = enqueue(client, 2)
    with sandbox.working(lease=3600):
        server.wait_for_calls(1)
        client.cancel(first)
        assert client.wait(second, 30).status == "succeeded"
    assert server.calls[0].abandoned


def test_caps_hold_and_every_slot_comes_back_under_kill_9(sandbox, client, cli, by_hand, sql):
    entries = {"a": "max_concurrency = 7", "route": "max_failover = 100"}
    sandbox.apply(routes("a, cost = 0.01", extra=owner_entry(max_running=3), **entries))
    server = sandbox.simulator.provider("a")
    server.always(Reply(delay=CALL_SECONDS))
    workers = [cli.worker("--lease", 1, "--concurrency", 3) for _ in range(4)]
    jobs = client.enqueue_many({"prompt": owner, "owner": owner} for owner in "abc" * 80)
    chance = random.Random(5)
    for _ in range(8):
        server.wait_for_calls(min(len(server.calls) + chance.randint(3, 20), len(jobs)))
        workers.pop(chance.randrange(4)).signal(signal.SIGKILL)
        workers.append(cli.start("worker", "--lease", 1, "--concurrency", 3))
    jobs = client.wait_many(jobs, 120)

    # A dead worker's call would have ended long before its lease does, so it needs no allowance.
    in_flight = [
        Counter(
            c.prompt for c in server.calls if 0 <= call.received_at - c.received_at < CALL_SECONDS
        )
        for call in server.calls
    ]
    assert max(counts.total() for counts in in_flight) == 7
    assert max(max(counts.values()) for counts in in_flight) == 3
    outcomes = Counter(attempt.outcome for job in jobs for attempt in job.attempts)
    assert outcomes["succeeded"] == len(jobs) <= len(server.calls) <= outcomes.total()
    [total] = client.usage(by=())
    assert (total.known, total.possibly_billed * 100) == (Decimal("2.4"), outcomes["unknown"])
    assert outcomes["unknown"] > 0
    for worker in workers:
        worker.signal(signal.SIGKILL)
        worker.exit_code()
    client.enqueue_many({"prompt": "x", "owner": owner} for owner in "abc" * 4)
    assert len(by_hand.claim(12)) == 7


def test_requests_per_minute_holds_though_workers_die(sandbox, client, cli, by_hand):
    sandbox.apply(routes("a", a="requests_per_minute = 12"))
    server = sandbox.simulator.provider("a")
    server.always(Reply(gate=Gate()))
    enqueue(client, 30)
    for calls in (5, 10, 12):
        worker = cli.worker("--lease", 1, "--concurrency", 5)
        server.wait_for_calls(calls)
        worker.signal(signal.SIGKILL)
    assert (by_hand.claim(5), len(server.calls)) == ([], 12)
