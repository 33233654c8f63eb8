"""The claim, on real PostgreSQL: weights, turns, limits and fencing."""

from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from functools import partial
from uuid import uuid4

import pytest

from orchestrator.db import leases
from orchestrator.db.connection import DataRefused
from orchestrator.db.query import Query, nothing
from tests.support.by_hand import PERIOD, success
from tests.support.samples import enqueue, routes


def owners(client, claimed):
    return [client.get(lease.id).owner for lease in claimed]


@pytest.mark.parametrize("batch", [1, 100])
def test_weights_hold_over_10000_picks(sandbox, by_hand, sql, batch):
    sandbox.apply(routes("a, weight = 6", "b, weight = 3", "c, weight = 1", "d, tier = 1"))
    enqueue(sandbox.client, 10_000)
    offers = by_hand.offers()
    settings = "SELECT setseed(0.5), set_config('synchronous_commit', 'off', false)"
    by_hand.pool.run(Query(settings, nothing))  # On the pool's only connection.
    picks = Counter(
        lease.provider
        for _ in range(10_000 // batch)
        for lease in by_hand.claim(batch, offers=offers)
    )
    assert picks.total() == 10_000
    assert picks == pytest.approx({"a": 6000, "b": 3000, "c": 1000}, abs=200)


def test_the_attempt_is_committed_with_the_lease(client, by_hand):
    job = client.enqueue("a fox", route="text")
    by_hand.claim()
    job = client.get(job.id)
    assert (job.status, [attempt.outcome for attempt in job.attempts]) == ("running", ["running"])


def test_one_owners_jobs_run_in_order(client, by_hand):
    ids = enqueue(client, 30, route="text")
    assert [lease.id for _ in range(10) for lease in by_hand.claim(3)] == ids


def test_owners_take_turns(client, by_hand):
    enqueue(client, 100, route="text", owner="a")
    enqueue(client, 2, route="text", owner="b")
    enqueue(client, 3, route="text", owner="c")
    assert owners(client, [by_hand.claim()[0] for _ in range(10)]) == list("abcabcacaa")


def test_a_batch_is_shared_among_owners_and_still_filled(client, by_hand):
    for owner, count in {"a": 100, "b": 2, "c": 100}.items():
        enqueue(client, count, route="text", owner=owner)
    assert Counter(owners(client, by_hand.claim(22))) == {"a": 10, "b": 2, "c": 10}


def test_priority_comes_before_age_and_route(client, by_hand):
    low = client.enqueue("x", route="text", priority="low")
    normal = client.enqueue("x", route="text")
    high = client.enqueue("x", route="image", priority="high")
    assert [by_hand.claim()[0].id for _ in range(3)] == [high.id, normal.id, low.id]


def test_caps_are_exact_under_racing_claimers(sandbox, by_hand, sql):
    limits = "[owners.default]\nmax_running = 3\n[owners.big]\nmax_running = 20"
    sandbox.apply(routes("a", "a, model = 'n'", a="max_concurrency = 17", extra=limits))
    sql(
        f"ALTER DATABASE {sql('SELECT current_database() d')[0]['d']} "
        "SET default_transaction_isolation = 'repeatable read'"
    )
    for owner in ("big", "u1", "u2"):
        enqueue(sandbox.client, 50, owner=owner)
    offers = by_hand.offers()
    with ThreadPoolExecutor(6) as threads:
        batches = list(threads.map(lambda _: by_hand.claim(4, offers=offers), range(30)))
    claimed = [lease for batch in batches for lease in batch]
    assert Counter(owners(sandbox.client, claimed)) == {"big": 11, "u1": 3, "u2": 3}
    by_hand.end(claimed[0])
    assert len(by_hand.claim(10)) == 1


def test_requests_per_minute_counts_finished_calls_too(sandbox, by_hand, sql):
    sandbox.apply(routes("a", a="requests_per_minute = 5"))
    [first, *_] = enqueue(sandbox.client, 12)
    by_hand.play(None, None)
    assert len(by_hand.claim(10)) == 3
    assert by_hand.claim(10) == []
    sql("UPDATE orchestrator.call_counts SET second = second - interval '62 s'")
    assert len(by_hand.claim(10)) == 5
    assert sandbox.client.get(first).status == "succeeded"


def test_a_full_member_leaves_its_share_to_its_tier(sandbox, by_hand):
    sandbox.apply(routes("a, weight = 1000", "b", a="max_concurrency = 2"))
    enqueue(sandbox.client, 20)
    assert Counter(lease.provider for lease in by_hand.claim(20)) == {"a": 2, "b": 18}


def test_a_busy_tier_is_waited_for(sandbox, by_hand, sql):
    sandbox.apply(routes("a", "b, tier = 1", a="max_concurrency = 1"))
    enqueue(sandbox.client, 3)
    sql("UPDATE orchestrator.queue SET ready_at = ready_at - interval '1 h'")
    assert [lease.provider for lease in by_hand.claim(3)] == ["a"]


def test_only_old_jobs_overflow(sandbox, by_hand, sql):
    sandbox.apply(
        routes("a", "b, tier = 1", a="max_concurrency = 1", route='overflow_after = "1m"')
    )
    first, second, _young = enqueue(sandbox.client, 3)
    sql(
        "UPDATE orchestrator.queue SET ready_at = ready_at - interval '61 s' WHERE id <= %s", second
    )
    claimed = {lease.id: lease.provider for lease in by_hand.claim(3)}
    assert claimed == {first: "a", second: "b"}
    assert "still busy after 60 s" in sandbox.client.get(second).attempts[0].reason


def test_an_offer_made_on_an_outdated_provider_is_refused(sandbox, by_hand):
    sandbox.apply(routes("a"))
    enqueue(sandbox.client, 1)
    offers = by_hand.offers()
    sandbox.apply(routes("a", a="enabled = false"))
    assert by_hand.claim(offers=offers) == []


def test_a_claim_reads_no_blocked_job_and_no_history(sandbox, by_hand):
    extra = "[owners.capped]\nmax_running = 1"
    sandbox.apply(routes("a, lacks = ['seed']", "b", b="enabled = false", extra=extra))
    enqueue(sandbox.client, 1, owner="capped")
    by_hand.claim()
    enqueue(sandbox.client, 10_000, seed=1)
    enqueue(sandbox.client, 10_000, owner="capped")
    [wanted] = enqueue(sandbox.client, 1, owner="other")
    claimed, rows_read = by_hand.rows_read(5)
    assert [lease.id for lease in claimed] == [wanted]
    assert 0 < rows_read["queue"] < 50
    assert (rows_read["generations"], rows_read["calls"]) == (1, 0)  # The claimed job's request.


def test_an_expired_lease_holds_until_another_takes_it(client, by_hand, sql):
    enqueue(client, 2, route="text")
    kept, taken = by_hand.claim(2)
    sql("UPDATE orchestrator.leases SET expires_at = now() - interval '1 h', duration = '0 s'")
    result = by_hand.pool.run(leases.take_expired(str(uuid4()), PERIOD, [kept.id], None, False))
    assert [lease.id for lease in result.leases] == [taken.id]
    assert by_hand.pool.run(leases.renew([kept, taken])) == [1]
    assert not by_hand.end(taken)
    assert not by_hand.end(taken, "quota")
    assert client.get(taken.id).status == "running"
    assert sql("SELECT state FROM orchestrator.breakers") == [{"state": "closed"}]
    assert by_hand.end(kept)


def test_nothing_is_reclaimed_for_a_lease_period_after_an_outage(client, by_hand, sql):
    enqueue(client, 1, route="text")
    by_hand.claim()

    def take(last=None, reconnected=False):
        return by_hand.pool.run(leases.take_expired(str(uuid4()), PERIOD, [], last, reconnected))

    sql("UPDATE orchestrator.leases SET expires_at = '2000-01-01', duration = '1 day'")
    assert take().leases == []  # PostgreSQL started less than a period ago.
    sql("UPDATE orchestrator.leases SET duration = now() - pg_postmaster_start_time()")
    reconnected = take(reconnected=True)
    assert reconnected.leases == take(reconnected).leases == []
    assert take(leases.Taken(leases=[], at="2000-01-01", back_since="2000-01-01")).leases == []
    in_touch = leases.Taken(leases=[], at=take(reconnected).at, back_since="2000-01-01")
    assert len(take(in_touch).leases) == 1


def test_a_new_worker_reclaims_nothing_for_half_a_period(client, by_hand, sql):
    enqueue(client, 1, route="text")
    by_hand.claim()
    period = timedelta(seconds=3)
    sql("SELECT pg_sleep_until(pg_postmaster_start_time() + %s)", period)
    sql("UPDATE orchestrator.leases SET expires_at = '2000-01-01', duration = %s", period)
    take = partial(leases.take_expired, str(uuid4()), period, [], reconnected=False)
    first = by_hand.pool.run(take(None))
    assert first.leases == []
    [later] = sql("SELECT clock_timestamp()::text AS at FROM pg_sleep(1.5)")
    in_touch = leases.Taken(leases=[], at=later["at"], back_since=first.back_since)
    assert len(by_hand.pool.run(take(in_touch)).leases) == 1


def test_a_repeated_claim_gives_the_same_leases_renewed(client, by_hand, sql):
    enqueue(client, 3, route="text")
    claimed = by_hand.claim(2)
    sql("UPDATE orchestrator.leases SET expires_at = now()")
    again = leases.Claim("w", claimed[0].token, PERIOD, 0, {}, None, repeated=True)
    assert set(by_hand.pool.run(leases.claim(again)).leases) == set(claimed)
    assert sql("SELECT 1 FROM orchestrator.leases WHERE expires_at < now()") == []


def test_a_repeated_settlement_reports_that_it_took_effect(client, by_hand):
    enqueue(client, 1, route="text")
    [lease] = by_hand.claim()
    assert by_hand.end(lease)
    finished = client.get(lease.id)
    assert by_hand.end(lease)
    assert client.get(lease.id) == finished


def test_a_value_that_cannot_be_stored_is_told_from_an_outage(client, by_hand):
    enqueue(client, 1, route="text")
    [lease] = by_hand.claim()
    with pytest.raises(DataRefused):
        by_hand.pool.run(leases.settle([success(lease, warnings=["\0"])]))


def test_cancel_and_finalize_race_to_one_final_state(client, by_hand, sql):
    enqueue(client, 150, route="text")
    claimed = by_hand.claim(150)
    with ThreadPoolExecutor(2) as threads:
        for number, lease in enumerate(claimed):
            code = "no_output" if number % 3 == 0 else None  # On its way back to the queue.
            ended = threads.submit(by_hand.end, lease, code)
            cancelled = threads.submit(client.cancel, lease.id)
            expected = "succeeded" if ended.result() and not code else "cancelled"
            assert cancelled.result().status == client.get(lease.id).status == expected
    assert sql("SELECT id FROM orchestrator.queue UNION SELECT id FROM orchestrator.leases") == []
    assert sql("SELECT 1 FROM orchestrator.attempts WHERE outcome = 'running'") == []
