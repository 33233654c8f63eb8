"""Turns among owners, scheduled starts, time limits, and where a job stands."""

import random
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import psycopg
import pytest

from orchestrator import InvalidRequest
from orchestrator.db import upkeep
from orchestrator.testing import Gate, Reply
from tests.support.polled import until_saved, use_replicate
from tests.support.processes import until
from tests.support.samples import enqueue, owner_entry, routes, story

HOUR = timedelta(hours=1)


def one_each(client, owners, **options):
    return client.enqueue_many({"prompt": "x", "owner": owner, **options} for owner in owners)


def owners_served(client, by_hand, count):
    return [client.get(by_hand.claim()[0].id).owner for _ in range(count)]


def test_a_newcomer_waits_one_turn_for_a_backlog_on_its_route_or_another(client, by_hand):
    enqueue(client, 5000, route="text", owner="whale")
    by_hand.claim(10)
    for route in ("text", "image") * 5:
        client.enqueue("x", route=route, owner="small")
        assert "small" in owners_served(client, by_hand, 2)


def test_a_lane_of_its_own_gives_an_owner_no_more_turns(client, by_hand):
    enqueue(client, 100, route="image", owner="whale")
    one_each(client, list("abcdefghi") * 10, route="text")
    served = Counter(owners_served(client, by_hand, 50))
    assert len(served) == 10
    assert max(served.values()) <= 6


@pytest.mark.parametrize("block", ["max_running", "daily_budget", "start_at"])
def test_blocked_owners_cost_a_claim_nothing(sandbox, client, by_hand, block):
    limits = {"max_running": {"max_running": 1}, "daily_budget": {"daily_budget": 1}}
    sandbox.apply(routes("a, cost = 1", extra=owner_entry(**limits.get(block, {}))))
    start = HOUR if block == "start_at" else None
    one_each(client, [f"u{n}" for n in range(500)] * 2, start_at=start)
    for lease in by_hand.claim(1000):
        if block == "daily_budget":
            by_hand.end(lease)
    assert by_hand.claim(1) == []
    wanted = client.enqueue("x", owner="other")
    claimed, rows_read = by_hand.rows_read(5)
    assert [lease.id for lease in claimed] == [wanted.id]
    assert rows_read["lines"] + rows_read["queue"] + rows_read["ledger"] < 30


def test_a_capped_owner_goes_on_when_a_job_ends_or_is_cancelled(sandbox, client, by_hand):
    sandbox.apply(routes("a", extra=owner_entry(max_running=1)))
    ids = enqueue(client, 4)
    ends = by_hand.end, lambda lease: client.cancel(lease.id), lambda _: client.erase(ids[2])
    for job_id, end in zip(ids, ends, strict=False):
        [lease] = by_hand.claim(5)
        assert by_hand.claim_once(1, by_hand.offers(), only_job=ids[3]).leases == []
        assert (lease.id, by_hand.claim(5)) == (job_id, [])
        end(lease)
    assert [lease.id for lease in by_hand.claim(5)] == ids[3:]


def test_no_job_is_forgotten_while_lines_open_and_close_at_once(sandbox, client, by_hand, sql):
    sandbox.apply(routes("a, cost = 1", extra=owner_entry(max_running=2, daily_budget=10_000)))
    owners = random.Random(1).choices("abcde", k=600)

    def produce():
        with psycopg.connect(sandbox.database_url) as connection:
            for number, owner in enumerate(owners):
                client.enqueue("x", owner=owner, connection=connection)
                if number % 3 == 0:
                    connection.commit()

    def consume():
        while (leases := by_hand.claim(3)) or not producing.done():
            for lease in leases:
                by_hand.end(lease, "no_output" if lease.attempt == 1 else None)
            by_hand.pool.run(upkeep.forget_empty_lanes())
            by_hand.pool.run(upkeep.fold_depths())

    with ThreadPoolExecutor(4) as threads:
        producing = threads.submit(produce)
        for task in [producing, *(threads.submit(consume) for _ in range(3))]:
            task.result()
    consume()
    assert sql("SELECT status, count(*) FROM orchestrator.jobs GROUP BY 1") == [
        {"status": "succeeded", "count": 600}
    ]
    assert sql("SELECT queued FROM orchestrator.queue_depth") == [{"queued": 0}]
    assert sql("SELECT * FROM orchestrator.lines") == []


def test_a_job_committed_late_is_found_though_its_owners_line_closed(sandbox, client, by_hand):
    client.enqueue("first", route="text")
    with psycopg.connect(sandbox.database_url) as connection:
        late = client.enqueue("late", route="text", connection=connection)
        by_hand.play(None)
        assert by_hand.claim() == []
    assert [lease.id for lease in by_hand.claim()] == [late.id]


def test_a_scheduled_job_starts_at_its_time_and_holds_up_no_other(sandbox, client):
    far = client.enqueue("far", route="text", start_at=datetime.now(UTC) + HOUR)
    soon = client.enqueue("soon", route="text", start_at=timedelta(seconds=1))
    now = client.enqueue("now", route="text", start_at=datetime(2020, 1, 1, tzinfo=UTC))
    assert (soon.start_at - soon.created_at, now.start_at) == (timedelta(seconds=1), None)
    with sandbox.working():
        [attempt] = client.wait(soon.id, 30).attempts
    assert attempt.started_at >= soon.start_at
    assert [call.prompt for call in sandbox.provider.calls] == ["now", "soon"]
    assert client.get(far.id).start_at == far.start_at
    assert client.waiting_for(far.id) == f"it is scheduled for {far.start_at:%Y-%m-%d %H:%M:%S} UTC"
    assert client.place_in_line(far.id) is None


def test_an_idle_worker_is_told_to_poll_quickly_only_near_a_start(client, by_hand, sql):
    client.enqueue("x", route="text", start_at=HOUR)
    assert by_hand.claim() == []
    assert not by_hand.claim_once(1, {}).due_soon
    sql("UPDATE orchestrator.lines SET until = now() + '0.99 s'")
    answer = by_hand.claim_once(1, {})
    assert answer.due_soon or answer.any_left


def test_time_limits_count_from_the_start_and_a_drain_waits_for_it(sandbox, client, sql):
    sandbox.apply(routes("a", route="deadline = '1h'\nqueue_timeout = '1m'"))
    [row] = sql("SELECT orchestrator.enqueue('main', 'x', start_at => now() + '1 s') AS id")
    start = client.get(row["id"]).start_at
    assert sql("SELECT deadline, expires_at FROM orchestrator.queue") == [
        {"deadline": start + HOUR, "expires_at": start + HOUR / 60}
    ]
    sandbox.drain()
    assert client.get(row["id"]).status == "succeeded"


@pytest.mark.parametrize(
    ("start", "cause"),
    [
        (datetime(2030, 1, 1), "no time zone"),
        ("tomorrow", "a datetime or a timedelta"),
        (timedelta.max, "more than a year"),
        (datetime.max.replace(tzinfo=UTC), "more than a year"),
    ],
)
def test_a_bad_start_is_refused(client, start, cause):
    with pytest.raises(InvalidRequest, match=cause):
        client.enqueue("x", route="text", start_at=start)


def test_queue_timeout_fails_only_a_job_that_never_started(sandbox, client, by_hand):
    sandbox.apply(routes("a", route="queue_timeout = 2"))
    tried, given_back, running, untried = enqueue(client, 4)
    leases = by_hand.claim(3)
    by_hand.end(leases[0], "no_output")
    by_hand.end(leases[1], "worker_lost")
    client.disable_provider("a")
    with sandbox.working():
        ended = client.wait_many([given_back, untried], 30)
    assert [job.error.code for job in ended] == ["queue_timeout"] * 2
    assert "it is disabled" in ended[0].error.message
    assert [client.get(job).status for job in (tried, running)] == ["queued", "running"]


def test_a_job_that_times_out_at_its_owners_cap_says_so(sandbox, client):
    sandbox.apply(routes("a", route="queue_timeout = 0.1", extra=owner_entry(max_running=0)))
    with sandbox.working():
        job = client.wait(client.enqueue("x").id, 30)
    assert job.error.message == "its time ran out in the queue: its owner's max_running is 0"


def test_the_deadline_ends_a_running_call(sandbox, client):
    sandbox.apply(routes("a, cost = 0.5", route="deadline = 1.5"))
    server = sandbox.simulator.provider("a")
    server.always(Reply(gate=Gate()))
    with sandbox.working():
        job = client.wait(client.enqueue("x").id, 30)
        server.wait_until(lambda: server.calls[0].abandoned)
    assert (job.status, job.error.code) == ("failed", "deadline_exceeded")
    assert story(job) == [("a", "cancelled")]
    assert client.usage()[0].possibly_billed == 0.5


def test_the_deadline_cancels_a_polled_job_at_its_provider(sandbox, client, sql):
    server, _ = use_replicate(sandbox)
    job = client.enqueue("x")
    with sandbox.working():
        until_saved(sandbox, server)
        sql("UPDATE orchestrator.leases SET deadline = now()")
        assert client.wait(job.id, 30).error.code == "deadline_exceeded"
        until(lambda: server.jobs[0].cancelled)


def test_the_place_in_line_follows_turns_and_priorities(client, by_hand):
    whale = enqueue(client, 3000, route="text", owner="whale")
    small = enqueue(client, 3, route="text", owner="small")
    enqueue(client, 7, route="text", owner="urgent", priority="high")
    enqueue(client, 50, route="text", owner="patient", priority="low")
    enqueue(client, 50, route="image", owner="elsewhere", priority="low")
    places = [client.place_in_line(job) for job in (small[0], small[2], whale[-1])]
    assert places == [9, 13, 3010]
    assert [lease.id for _ in range(13) for lease in by_hand.claim()].count(small[2]) == 1
    assert client.place_in_line(small[0]) is None


def test_the_place_in_line_is_sampled_among_many_owners(client):
    one_each(client, [f"u{n}" for n in range(400) for _ in range(1 + n % 5)], route="text")
    mine = enqueue(client, 3, route="text")
    assert client.place_in_line(mine[2]) == pytest.approx(3 + 80 * (1 + 2 + 3 * 3), rel=0.15)
