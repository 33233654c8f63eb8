"""Daily budgets: reserved with the attempt, and released only when it is surely unbilled."""

import random
import re
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from decimal import Decimal

import psycopg
import pytest

from orchestrator import BudgetExceeded, ConfigError, Stalled
from orchestrator.testing import Reply
from tests.support.samples import enqueue, owner_entry, routes, run, statuses, story

BY_TOKEN = "cost_per_million_tokens = { input = 1, output = 10 }"


@pytest.fixture(params=["owner", "provider"])
def budget(request, sandbox):
    """Applies a route whose first provider, or each owner, has that budget."""

    def apply(amount, *members, **more):
        entry = {"extra": owner_entry(daily_budget=amount)}
        entry = entry if request.param == "owner" else {"a": f"daily_budget = {amount}"}
        sandbox.apply(routes(*members, **entry, **more))

    return apply


@pytest.fixture
def midnight(sql):
    def pass_it():
        sql("UPDATE orchestrator.ledger SET day = day - 1")
        sql("UPDATE orchestrator.leases SET started_at = started_at - interval '24 h'")
        sql(
            "UPDATE orchestrator.lines SET until = now() WHERE until <= (now() AT TIME ZONE 'UTC')"
            "::date + 1"
        )

    return pass_it


def test_a_budget_for_three_images_buys_three_of_fifty(sandbox, client, cli, budget):
    budget(0.12, "a, cost = 0.04", kind="image")
    server = sandbox.simulator.provider("a")
    server.always(Reply(delay=0.2))
    for _ in range(3):
        cli.worker("--concurrency", 2)
    ids = enqueue(client, 50)
    stalled = cli("worker", "--drain", code=1).stderr
    assert "daily_budget" in stalled
    assert re.search(
        r"(owner's daily_budget has \$0.00 left of \$0.12|provider a has less left) until midnight",
        client.waiting_for(ids[-1]),
    )
    assert (len(server.calls), statuses(client)) == (3, {"succeeded": 3, "queued": 47})
    assert client.usage()[0].cost == Decimal("0.12")
    with pytest.raises(BudgetExceeded, match=r"may cost \$0.04"):
        client.enqueue("one more")
    assert "over budget" in cli("enqueue", "one more", code=1).stderr


@pytest.mark.parametrize("seed", range(3))
def test_racing_claims_never_overshoot_and_use_what_there_is(sandbox, client, by_hand, seed):
    chance = random.Random(seed)
    entries = {"a": "daily_budget = 40", "extra": owner_entry(daily_budget=25)}
    sandbox.apply(routes("a, cost = 1", "b, cost = 2", route="max_failover = 50", **entries))
    client.enqueue_many(
        {"prompt": "x", "owner": chance.choice("uvwx"), "n": chance.randint(1, 3)}
        for _ in range(200)
    )
    ends = [{}, {"code": "no_output"}, {"code": "no_output", "lost": True}]

    def work(_):
        while leases := by_hand.claim(chance.randint(1, 8)):
            for lease in leases:
                by_hand.end(lease, **chance.choice(ends))

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(work, range(4)))
    work(0)
    assert all(25 - 6 < row.cost <= 25 for row in client.usage(by=["owner"]))
    assert client.usage(provider="a", by=())[0].cost <= 40


def test_only_what_is_surely_unbilled_is_released(client, by_hand, budget):
    budget(4, "a, cost = 1", route="max_failover = 10")
    enqueue(client, 10)
    refused, lost, cancelled, doubtful = by_hand.claim(10)
    assert "reserved the rest" in client.waiting_for(client.list()[0].id)
    by_hand.end(lost, "no_output", lost=True)
    by_hand.end(doubtful, "no_output", billed="maybe")
    client.cancel(cancelled.id)
    assert by_hand.claim(10) == []
    by_hand.end(refused, "no_output")
    assert len(by_hand.claim(10)) == 1


def test_jobs_wait_for_the_next_day_or_a_larger_budget(client, by_hand, budget, midnight):
    budget(2, "a, cost = 1")
    enqueue(client, 10)
    done, running = by_hand.claim(10)
    by_hand.end(done)
    assert by_hand.claim(10) == []
    midnight()
    by_hand.end(running)  # It is yesterday's.
    assert [by_hand.end(lease) for lease in by_hand.claim(10)] == [True] * 2
    assert by_hand.claim(10) == []
    budget(5, "a, cost = 1")
    assert len(by_hand.claim(10)) == 3
    assert [row.cost for row in client.usage()] == [2, 2]


def test_jobs_go_to_a_member_that_they_can_pay_for(sandbox, client, budget, midnight):
    budget(2, "a, cost = 1", "b, tier = 1, cost = 0")
    ids = enqueue(client, 5)
    sandbox.drain()
    jobs = client.wait_many(ids)
    assert [story(job) for job in jobs] == [[(name, "succeeded")] for name in "aabbb"]
    assert jobs[-1].attempts[0].reason == "tier 1; a/m would exceed a daily_budget"
    assert story(run(sandbox)) == [("b", "succeeded")]
    midnight()
    assert story(run(sandbox)) == [("a", "succeeded")]


def test_a_backlog_goes_back_to_its_first_member_the_next_day(client, by_hand, budget, midnight):
    budget(1, "a, cost = 1", "b, tier = 1, cost = 0", b="max_concurrency = 1")
    enqueue(client, 10)
    by_hand.play(None)
    assert [lease.provider for lease in by_hand.claim(5)] == ["b"]
    midnight()
    assert [lease.provider for lease in by_hand.claim(5)] == ["a"]


@pytest.mark.parametrize("spent", ["before the enqueue", "since"])
def test_a_busy_member_that_a_job_cannot_pay_for_is_not_waited_for(sandbox, client, by_hand, spent):
    sandbox.apply(routes("a, cost = 1", "b, tier = 1, cost = 0", a="max_concurrency = 1"))
    client.set_limits("poor", daily_budget=1 if spent == "since" else 0, max_running=1)
    enqueue(client, 1, owner="rich")
    by_hand.claim()
    enqueue(client, 3, owner="poor")
    if spent == "since":
        assert by_hand.claim() == []
        client.set_limits("poor", daily_budget=0)
    for _ in range(3):
        [lease] = by_hand.claim(5)
        assert by_hand.end(lease)
        assert lease.provider == "b"


def test_cheap_jobs_do_not_follow_a_dear_one_to_a_later_tier(sandbox, client):
    sandbox.apply(routes("a, cost = 1", "b, tier = 1, cost = 10", a="daily_budget = 3"))
    jobs = client.enqueue_many({"prompt": "x", "n": n} for n in (4, 1, 1, 1))
    sandbox.drain()
    assert [job.attempts[0].provider for job in client.wait_many(jobs)] == list("baaa")


def test_a_job_that_waits_for_a_providers_reservations_passes_its_turn_on(sandbox, client, by_hand):
    sandbox.apply(routes("a, cost = 1", a="daily_budget = 4"))
    *_, small = client.enqueue_many(
        {"prompt": "x", "owner": o, "n": 4 if o == "b" else 1} for o in "abc"
    )
    by_hand.claim()
    assert [lease.id for _ in range(2) for lease in by_hand.claim()] == [small.id]


def test_a_line_that_is_over_budget_comes_back_at_midnight(client, by_hand, budget, sql):
    budget(1, "a, cost = 1")
    enqueue(client, 2)
    # It stays yesterday, so that midnight is nearer than any other reason to look again.
    sql("""CREATE OR REPLACE FUNCTION orchestrator.utc_day(moment timestamptz) RETURNS date
           RETURN (moment AT TIME ZONE 'UTC')::date - 1""")
    by_hand.play(None)
    by_hand.claim_once(1, by_hand.offers())
    assert sql("SELECT until = date_trunc('day', now(), 'UTC') AS so FROM orchestrator.lines") == [
        {"so": True}
    ]


def test_a_guess_at_the_tokens_is_no_more_than_was_reserved(sandbox, client, budget):
    budget(0.0105, f"a, {BY_TOKEN}, max_tokens = 1000")
    choice = {"index": 0, "message": {"content": "words " * 900}, "finish_reason": "stop"}
    sandbox.simulator.provider("a").always(Reply(json={"choices": [choice]}))
    assert Decimal("0.01") < run(sandbox).attempts[0].cost <= Decimal("0.0105")


def test_what_is_only_reserved_sends_no_job_to_a_later_tier(client, by_hand, budget):
    budget(1, "a, cost = 1", "b, tier = 1, cost = 0")
    enqueue(client, 2)
    [first] = by_hand.claim(5)
    by_hand.end(first, cost=Decimal(0))
    assert [lease.provider for lease in by_hand.claim(5)] == ["a"]


@pytest.mark.parametrize("end", ["cancel", "deadline"])
def test_one_owners_large_job_holds_up_no_other_owner(sandbox, client, by_hand, sql, end):
    sandbox.apply(routes("a, cost = 1", a="daily_budget = 4"))
    enqueue(client, 1, owner="a")
    large = client.enqueue("x", owner="a", n=4)
    behind = client.enqueue("x", owner="a")
    by_hand.play(None)
    [other] = enqueue(client, 1, owner="b")
    assert [lease.id for lease in by_hand.claim(5)] == [other]
    assert "the daily_budget of the provider a has less left" in client.waiting_for(large.id)
    assert f"behind its owner's job {large.id}" in client.waiting_for(behind.id)
    if end == "cancel":
        client.cancel(large.id)
    else:
        sql("SELECT orchestrator.fail_queued(ARRAY[%s::uuid], NULL, '')", large.id)
    assert [lease.id for lease in by_hand.claim(5)] == [behind.id]


def test_owners_still_take_turns_when_reservations_are_the_limit(sandbox, client, by_hand):
    sandbox.apply(routes("a, cost = 1", a="daily_budget = 1"))
    client.enqueue_many({"prompt": "x", "owner": owner} for owner in "abc" * 3)
    served = ""
    for _ in range(6):
        [lease] = by_hand.claim(100)
        by_hand.end(lease, cost=Decimal(0))
        served += client.get(lease.id).owner
    assert served == "abcabc"


def test_tokens_are_reserved_at_their_most_and_charged_as_used(sandbox, client, budget):
    budget(0.025, f"a, {BY_TOKEN}, max_tokens = 1000")
    server = sandbox.simulator.provider("a")
    server.always(Reply(delay=0.05))
    enqueue(client, 12)
    sandbox.drain()
    starts = [call.received_at for call in server.calls]
    assert min(later - first for first, later in zip(starts, starts[2:], strict=False)) >= 0.05
    assert {call.asked.max_tokens for call in server.calls} == {1000}
    assert 0 < client.limits("default").spent_today < Decimal("0.002")
    with pytest.raises(BudgetExceeded):
        client.enqueue("x", max_tokens=2500)
    with pytest.raises(BudgetExceeded):
        client.enqueue("x" * 25_000, max_tokens=1)


@pytest.mark.parametrize(
    ("member", "needs"), [("a", "a cost"), (f"a, {BY_TOKEN}", "max_tokens, to bound")]
)
def test_a_budget_needs_prices(client, budget, member, needs):
    with pytest.raises(ConfigError, match=rf"routes.main, member 1 \(a/m\): .* needs {needs}"):
        budget(1, member)
    client.enqueue("the old routes stand", route="text")


def test_a_bound_that_cannot_be_sent_is_refused(budget):
    with pytest.raises(ConfigError, match="cannot be sent max_tokens"):
        budget(1, f"a, {BY_TOKEN}, max_tokens = 9, lacks = ['max_tokens']")
    budget(1, f"a, {BY_TOKEN}, lacks = ['max_tokens'], extra_body = {{ max_new_tokens = 9 }}")


def test_a_job_for_a_later_day_needs_only_to_fit_a_whole_budget(sandbox, client, budget):
    budget(1, "a, cost = 1")
    run(sandbox)
    client.enqueue("x", start_at=timedelta(days=1))
    with pytest.raises(BudgetExceeded, match="more than all of"):
        client.enqueue("x", n=2, start_at=timedelta(days=1))


def test_a_providers_budget_needs_only_its_own_prices_and_an_owners_all(sandbox, client):
    sandbox.apply(routes("a, cost = 1", "b", a="daily_budget = 1"))
    with pytest.raises(ConfigError, match="member 2"):
        client.set_limits("u", daily_budget=1)
    sandbox.apply(routes("a, cost = 1", "b, cost = 0"))
    client.set_limits("u", daily_budget=1)
    with pytest.raises(ConfigError, match="member 2"):
        sandbox.apply(routes("a, cost = 1", "b"))


def test_a_job_from_before_the_prices_is_not_bought_blind(sandbox, client, budget):
    sandbox.apply(routes("a"))
    job = client.enqueue("x")
    budget(1, "a, cost = 1")
    for attempt in (sandbox.drain, lambda: sandbox.worker().process_one(job.id)):
        with pytest.raises(Stalled, match="before its route had prices"):
            attempt()
    client.cancel(job.id)
    again = client.retry(job.id)
    assert sandbox.worker().process_one(again.id).status == "succeeded"


def test_a_repeat_is_answered_and_plain_sql_refused_over_budget(sandbox, client, sql, budget):
    budget(1, "a, cost = 1")
    job = run(sandbox, key="k")
    assert client.enqueue("a fox", key="k") == job
    with pytest.raises(psycopg.errors.InsufficientResources, match="over budget"):
        sql("SELECT orchestrator.enqueue('main', 'x')")


def test_status_shows_a_providers_budget(sandbox, cli):
    sandbox.apply(routes("a, cost = 1", a="daily_budget = 1.5"))
    run(sandbox)
    cli.worker()
    assert cli.json("status")["budgets"] == [
        {"provider": "a", "daily_budget": "1.50", "spent_today": "1.00", "reserved": "0.00"}
    ]
    assert "down: its daily_budget is spent" in cli("status").stdout
