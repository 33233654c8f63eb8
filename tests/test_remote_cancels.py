"""A remote job that nobody waits for is cancelled at its provider."""

from signal import SIGKILL, SIGTERM

import pytest

from orchestrator.testing import Gate, Reply
from tests.support.polled import MEMBER, after_more_polls, until_saved, use_replicate
from tests.support.samples import enqueue, routes, story


def test_a_cancel_with_no_worker_reaches_the_provider_when_one_comes(sandbox, cli, sql):
    server, _ = use_replicate(sandbox)
    doomed = cli.worker()
    job = sandbox.client.enqueue("a fox")
    until_saved(sandbox, server)
    doomed.signal(SIGKILL)
    sandbox.client.cancel(job.id)
    faults = [Reply(status=503, body=b"")]
    server.intercept = lambda call: faults.pop() if faults and "cancel" in call.path else None
    worker = cli.worker().wait_for("cancelled at the provider")
    worker.signal(SIGTERM)
    assert (worker.exit_code(), faults, server.jobs[0].cancelled) == (0, [], True)
    assert sql("SELECT * FROM orchestrator.unwanted") == []


def test_an_interrupted_generate_cancels_at_the_provider(sandbox, cli):
    server, _ = use_replicate(sandbox)
    command = cli.start("generate", "a fox")
    until_saved(sandbox, server)
    command.signal(SIGTERM)
    assert command.exit_code() != 0
    assert server.jobs[0].cancelled


@pytest.mark.parametrize("reply", [Reply(status=503, body=b""), Reply(body=b"<html>Wait</html>")])
def test_a_cancel_that_fails_before_a_failover_is_made_up_for(sandbox, reply):
    server, _ = use_replicate(sandbox, "run_timeout = 0.3", "b, tier = 1")
    server.intercept = lambda call: reply if "cancel" in call.path else None
    job = sandbox.client.enqueue("a fox")
    with sandbox.working():
        job = sandbox.client.wait(job.id, 30)
        assert [attempt.outcome for attempt in job.attempts] == ["unknown", "succeeded"]
        server.intercept = lambda call: None
        server.wait_until(lambda: server.jobs[0].cancelled)


def test_a_job_that_is_cancelled_before_its_submit_is_not_bought(sandbox, cli):
    server, _ = use_replicate(sandbox)
    server.intercept = lambda call: Reply(json={}, gate=Gate())  # The look-up of its schema.
    worker = cli.worker()
    job = sandbox.client.enqueue("a fox")
    server.wait_until(lambda: server.other_calls)
    sandbox.client.cancel(job.id)
    worker.wait_for("discarded")
    assert server.calls == []


def test_a_job_stays_at_its_address_and_is_cancelled_there(sandbox, cli):
    server, _ = use_replicate(sandbox)
    cli.worker()
    job = sandbox.client.enqueue("a fox")
    until_saved(sandbox, server)
    moved = 'kind = "replicate"\nbase_url = "{simulator}/moved/v1"'
    sandbox.apply(routes(MEMBER, kind="image", r=moved))
    sandbox.client.wait(sandbox.client.enqueue("at the new address").id, 30)
    after_more_polls(server, server.jobs[0])
    sandbox.client.cancel(job.id)
    server.wait_until(lambda: server.jobs[0].cancelled)


def test_a_job_keeps_its_slot_until_it_is_cancelled(sandbox, by_hand):
    server, _ = use_replicate(sandbox, "max_concurrency = 1")
    first, _ = enqueue(sandbox.client, 2)
    with sandbox.working():
        server.wait_for_calls(1)
    sandbox.client.cancel(first)
    assert by_hand.claim() == []
    with sandbox.working():
        server.wait_for_calls(2)
        assert server.jobs[0].cancelled


def test_a_cancel_that_hangs_holds_up_no_other(sandbox):
    server, _ = use_replicate(sandbox)
    first = sandbox.client.enqueue("a fox")
    hang = Gate()
    with sandbox.working():
        until_saved(sandbox, server)
        second = sandbox.client.enqueue("a hare")
        until_saved(sandbox, server, 2)
        stuck = f"predictions/{server.jobs[0].id}/cancel"
        server.intercept = lambda call: Reply(json={}, gate=hang) if call.path == stuck else None
        sandbox.client.cancel(first.id)
        server.wait_until(lambda: any(call.path == stuck for call in server.other_calls))
        sandbox.client.cancel(second.id)
        server.wait_until(lambda: server.jobs[1].cancelled, 20)  # A request's own limit is 30 s.
        hang.open()


def test_a_worker_that_was_replaced_cancels_nothing(sandbox, cli, database_proxy):
    server, gate = use_replicate(sandbox, "run_timeout = 3")
    cut_off = cli.worker("--lease", 1)
    job = sandbox.client.enqueue("a fox")
    until_saved(sandbox, server)
    database_proxy.cut()
    sandbox.apply(routes(MEMBER, kind="image", r='kind = "replicate"'))
    cli.worker("--lease", 1, **sandbox.env).wait_for("resumed")
    cut_off.wait_for("retrying", "checking a lease")
    database_proxy.mend()
    cut_off.wait_for("discarded")
    gate.open()
    assert story(sandbox.client.wait(job.id, 30)) == [("r", "succeeded")]
