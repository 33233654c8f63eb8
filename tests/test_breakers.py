"""The breakers' rules, one result at a time."""

import pytest

from tests.support.samples import enqueue, routes, story


@pytest.fixture(autouse=True)
def one_member(sandbox):
    sandbox.apply(routes("a", route="max_failover = 0"))


@pytest.fixture
def states(sql):
    return lambda: sorted(row["state"] for row in sql("SELECT state FROM orchestrator.breakers"))


@pytest.fixture
def cool_down(sql):
    """Ends the cool-down, and gives how long it was."""

    def end():
        [row] = sql(
            """UPDATE orchestrator.circuits SET probe_at = now() WHERE probe_at IS NOT NULL
               RETURNING extract(epoch FROM cooldown) AS seconds"""
        )
        return row["seconds"]

    return end


@pytest.fixture
def pause(sql):
    """Ends the pause, and gives how long it was."""

    def end():
        sql("UPDATE orchestrator.queue SET parked_until = NULL")
        [row] = sql(
            """UPDATE orchestrator.circuits
               SET paused_until = now(), paused_at = now() - (paused_until - paused_at)
               WHERE key_id = '*'
               RETURNING extract(epoch FROM paused_until - paused_at) AS seconds"""
        )
        return row["seconds"]

    return end


@pytest.mark.parametrize("code", ["unavailable", "timeout", "bad_output"])
def test_five_failures_in_a_row_open_it(client, by_hand, states, code):
    enqueue(client, 20)
    by_hand.play(*[code] * 4, None, *[code] * 4)
    assert states() == ["closed"]
    by_hand.play(code)
    assert states() == ["open"]
    assert by_hand.claim() == []


def test_half_of_the_last_twenty_open_it(client, by_hand, states):
    enqueue(client, 60)
    by_hand.play(*["unavailable", None] * 9, *[None] * 20, *["unavailable", None] * 9)
    assert states() == ["closed"]
    by_hand.play("unavailable")
    assert states() == ["open"]


def test_one_job_alone_cannot_open_it(sandbox, by_hand, states):
    sandbox.apply(routes("a", route="max_failover = 11"))
    enqueue(sandbox.client, 1)
    by_hand.play(*["unavailable"] * 12)
    assert states() == ["closed"]
    enqueue(sandbox.client, 1)
    by_hand.play("unavailable")
    assert states() == ["open"]


@pytest.mark.parametrize("code", ["content_policy", "invalid_request", "no_output", "worker_lost"])
def test_refusals_never_open_it(client, by_hand, states, code):
    enqueue(client, 30)
    by_hand.play(*[code] * 30)
    assert states() == ["closed"]


def test_exactly_one_probe_goes_out_and_its_success_closes_it(client, by_hand, states, cool_down):
    enqueue(client, 15)
    by_hand.play(*["unavailable"] * 5)
    cool_down()
    [probe] = by_hand.claim(10)
    assert probe.probe
    assert states() == ["probing"]
    assert by_hand.claim(10) == by_hand.claim(10, key="another") == []
    by_hand.end(probe)
    assert len(by_hand.claim(10)) == 9


def test_probes_take_turns_spend_nothing_and_back_off(client, by_hand, cool_down):
    enqueue(client, 5)
    by_hand.play(*["unavailable"] * 5)
    waiting = enqueue(client, 3)
    waits = []
    for _ in range(6):
        waits.append(cool_down())
        by_hand.play("unavailable")
    assert waits == [5, 10, 20, 40, 60, 60]
    for job in map(client.get, waiting):
        assert job.status == "queued"
        assert [(a.counted, a.repeats) for a in job.attempts] == [(False, 2)]


def test_a_probe_that_may_be_billed_spends_an_attempt(client, by_hand, cool_down):
    enqueue(client, 6)
    by_hand.play(*["unavailable"] * 5)
    cool_down()
    [probe] = by_hand.claim()
    by_hand.end(probe, "timeout", lost=True)
    assert client.get(probe.id).error.code == "failover_exhausted"


def test_results_from_before_the_last_transition_are_ignored(client, by_hand, states, cool_down):
    enqueue(client, 20)
    early = by_hand.claim(7)
    by_hand.play(*["unavailable"] * 5)
    by_hand.end(early.pop())
    assert states() == ["open"]
    cool_down()
    by_hand.play(None)
    for lease in early:
        by_hand.end(lease, "unavailable")
    assert states() == ["closed"]


@pytest.mark.parametrize("code", ["unauthorized", "quota", "model_not_found"])
def test_an_accounts_fault_stops_that_key_at_once_and_no_other(client, by_hand, code):
    enqueue(client, 10)
    by_hand.claim(key="good")
    [lease] = by_hand.claim(key="stale")
    by_hand.end(lease, code)
    assert by_hand.claim(5, key="stale") == []
    assert len(by_hand.claim(5, key="good")) == 5


def test_a_changed_key_gets_one_probe_at_once(client, by_hand, states):
    enqueue(client, 10)
    by_hand.play("unauthorized")
    by_hand.claim(5, key="new")  # The fleet first hears of the key.
    [probe] = by_hand.claim(5, key="new")
    assert probe.probe
    by_hand.end(probe)
    assert states() == ["closed"]
    assert len(by_hand.claim(5, key="new")) == 5


def test_a_changed_provider_entry_is_probed_at_once(sandbox, by_hand):
    enqueue(sandbox.client, 10)
    by_hand.play(*["unavailable"] * 5)
    sandbox.apply(routes("a", route="max_failover = 1"))
    assert by_hand.claim(5) == []
    sandbox.apply(routes("a", a="timeout = 9"))
    assert [lease.probe for lease in by_hand.claim(5)] == [True]


def test_each_model_has_its_own(sandbox, by_hand):
    sandbox.apply(routes("a", "a, model = 'other', tier = 1"))
    [job_id] = enqueue(sandbox.client, 1)
    by_hand.play("model_not_found", None)
    assert [attempt.model for attempt in sandbox.client.get(job_id).attempts] == ["m", "other"]


def test_rate_limits_pause_longer_each_time_and_share_one_row(client, by_hand, states, pause):
    [job_id, _] = enqueue(client, 2)
    pauses = []
    for _ in range(8):
        by_hand.play("rate_limited")
        assert (states(), by_hand.claim()) == (["paused"], [])
        pauses.append(pause())
    assert pauses == [1, 2, 4, 8, 16, 32, 60, 60]
    by_hand.play(None, "rate_limited")
    assert pause() == 1
    job = client.get(job_id)
    assert story(job) == [("a", "rate_limited"), ("a", "succeeded")]
    assert [(a.number, a.repeats) for a in job.attempts] == [(1, 8), (2, 1)]


@pytest.mark.parametrize(("named", "expected"), [(None, 1), (7, 7), (86_400, 600)])
def test_a_burst_of_rate_limits_is_one_pause(client, by_hand, pause, named, expected):
    enqueue(client, 10)
    for lease in by_hand.claim(10):
        by_hand.end(lease, "rate_limited", wait=named)
    assert pause() == expected


def test_a_rate_limited_job_stays_in_its_tier(sandbox, by_hand):
    sandbox.apply(routes("a", "b", "c, tier = 1"))
    [job_id] = enqueue(sandbox.client, 1)
    for _ in range(2):
        by_hand.end(by_hand.claim()[0], "rate_limited", wait=60)
    assert by_hand.claim() == []
    assert {attempt.provider for attempt in sandbox.client.get(job_id).attempts} == {"a", "b"}


def test_an_urgent_job_that_always_fails_does_not_take_every_probe(client, by_hand, cool_down):
    enqueue(client, 6)
    by_hand.play(*["unavailable"] * 5)
    [urgent] = enqueue(client, 1, priority="high")
    probed_by = set()
    for _ in range(30):
        cool_down()
        [probe] = by_hand.claim()
        probed_by.add(probe.id)
        by_hand.end(probe, "unavailable")
    assert probed_by > {urgent}


def test_a_job_that_is_always_rate_limited_lets_others_through(client, by_hand, pause, sql):
    enqueue(client, 1)
    for _ in range(2):
        by_hand.play("rate_limited")
        pause()
    by_hand.play("rate_limited")
    [other] = enqueue(client, 1)
    sql("UPDATE orchestrator.queue SET parked_until = parked_until - interval '4 s'")
    sql("UPDATE orchestrator.circuits SET paused_until = paused_until - interval '4 s'")
    assert [lease.id for lease in by_hand.claim(2)] == [other]
