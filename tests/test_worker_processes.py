"""The promises, with real worker processes and real signals."""

import json
import resource
import subprocess
from datetime import timedelta
from itertools import pairwise
from signal import SIGCONT, SIGINT, SIGKILL, SIGSTOP, SIGTERM

import pytest

from orchestrator.db.binaries import find_binaries
from orchestrator.testing import Gate, Reply
from tests.support.samples import enqueue, picture, routes, stored_files, story

LEASE = 2


@pytest.fixture
def gate(sandbox):
    """Holds the first call."""
    gate = Gate()
    sandbox.provider.script(Reply(gate=gate, images=[picture("blue")]))
    return gate


def start_a_call(sandbox):
    job = sandbox.client.enqueue("a fox", route="image")
    sandbox.provider.wait_for_calls(1)
    return job


def test_a_worker_frozen_past_its_lease_changes_nothing_and_leaves_no_object(sandbox, cli, gate):
    frozen = cli.worker("--lease", LEASE)
    job = start_a_call(sandbox)
    frozen.signal(SIGSTOP)
    gate.open()  # Its answer is waiting when it wakes.
    cli.worker("--lease", LEASE)
    job = sandbox.client.wait(job.id, 30)
    assert [attempt.outcome for attempt in job.attempts] == ["unknown", "succeeded"]

    frozen.signal(SIGCONT)
    frozen.wait_for("discarded", job.id).signal(SIGTERM)
    assert frozen.exit_code() == 0
    assert sandbox.client.get(job.id) == job
    assert stored_files(sandbox) == [job.outputs[0].key, job.outputs[0].thumbnail_key]


def test_a_frozen_worker_that_nobody_replaced_keeps_its_result(sandbox, cli, gate, sql):
    frozen = cli.worker("--lease", 1)
    job = start_a_call(sandbox)
    frozen.signal(SIGSTOP)
    sql("SELECT pg_sleep_until(expires_at + interval '1 s') FROM orchestrator.leases")
    frozen.signal(SIGCONT)
    gate.open()
    assert story(sandbox.client.wait(job.id, 30)) == [("simulated", "succeeded")]


def test_kill_9_restarts_the_job_within_a_lease_and_two_seconds(sandbox, cli, gate, sql):
    doomed = cli.worker("--lease", LEASE)
    job = start_a_call(sandbox)
    cli.worker("--lease", LEASE)
    doomed.signal(SIGKILL)
    [killed] = sql("SELECT now()")
    job = sandbox.client.wait(job.id, 30)
    assert story(job) == [("simulated", "worker_lost"), ("simulated", "succeeded")]
    assert job.attempts[1].started_at - killed["now"] < timedelta(seconds=LEASE + 2)


def test_a_job_that_kills_workers_ends(sandbox, cli):
    sandbox.apply(routes("simulated", route="max_failover = 1"))
    sandbox.provider.always(Reply(gate=Gate()))
    job = sandbox.client.enqueue("a fox")
    for calls in (1, 2):
        worker = cli.worker("--lease", 1)
        sandbox.provider.wait_for_calls(calls)
        worker.signal(SIGKILL)
    cli("worker", "--drain")
    job = sandbox.client.get(job.id)
    assert job.error.code == "failover_exhausted"
    assert [attempt.outcome for attempt in job.attempts] == ["unknown", "unknown"]


@pytest.mark.parametrize("stopping", [False, True])
def test_a_job_three_leases_long_is_called_once(sandbox, cli, stopping):
    sandbox.provider.always(Reply(delay=3 * LEASE + 0.5))
    holder = cli.worker("--lease", LEASE)
    job = start_a_call(sandbox)
    if stopping:
        holder.signal(SIGTERM)
    cli.worker("--lease", LEASE)
    assert story(sandbox.client.wait(job.id, 30)) == [("simulated", "succeeded")]
    assert len(sandbox.provider.calls) == 1


def test_an_outage_of_the_only_member_fails_none_of_200_jobs(sandbox, cli):
    concurrency, threshold = 10, 5
    down = Reply.error(503, delay=0.02)
    sandbox.provider.always(down)
    workers = [cli.worker("--concurrency", concurrency) for _ in range(2)]
    ids = enqueue(sandbox.client, 200, route="text")

    def gaps():
        times = [call.received_at for call in sandbox.provider.calls]
        return [b - a for a, b in pairwise(times) if b - a > 4]

    sandbox.provider.wait_until(gaps)  # The first probe, after the real cool-down.
    sandbox.provider.always(Reply())
    wasted = len(sandbox.provider.calls)
    jobs = list(sandbox.client.as_completed(ids, 60))

    assert [job.status for job in jobs] == ["succeeded"] * 200
    assert wasted <= concurrency * len(workers) + threshold + 1
    assert len(sandbox.provider.calls) == wasted + 200
    _first, second = gaps()
    assert second >= 10


def test_refusals_never_open_a_breaker(sandbox, cli, sql):
    refusals = [Reply.error(400, "moderation_blocked"), Reply.error(400), Reply.error(422)]
    sandbox.provider.script(*refusals * 20)
    enqueue(sandbox.client, 61, route="image")
    cli("worker", "--drain", "--concurrency", 3)
    assert len(sandbox.client.list(status="failed", limit=100)) == 60
    assert sql("SELECT state, changed_at FROM orchestrator.breakers") == [
        {"state": "closed", "changed_at": None}
    ]


def test_hundreds_of_jobs_are_in_flight_by_default_and_no_more(sandbox, cli):
    gate = Gate()
    sandbox.provider.always(Reply(gate=gate))
    ids = enqueue(sandbox.client, 300, route="text")
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, limits[1]))  # As macOS has it.
    cli.start("worker")
    resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    sandbox.provider.wait_for_calls(256)
    assert len(sandbox.client.list(status="queued")) == 300 - 256
    gate.open()
    assert {job.status for job in sandbox.client.as_completed(ids, 60)} == {"succeeded"}
    assert len(sandbox.provider.calls) == 300


def test_sigterm_finishes_the_call_and_claims_no_more(sandbox, cli, gate):
    worker = cli.worker()
    job = start_a_call(sandbox)
    worker.signal(SIGTERM)
    worker.wait_for("finishing")
    later = sandbox.client.enqueue("a fox", route="image")
    gate.open()
    assert worker.exit_code() == 0
    assert [sandbox.client.get(j.id).status for j in (job, later)] == ["succeeded", "queued"]
    assert {"event": "succeeded", "job_id": job.id}.items() <= json.loads(worker.lines[-2]).items()


@pytest.mark.parametrize("arguments", [("--grace", 0.2), ()])
def test_the_end_of_grace_or_a_second_signal_hands_the_job_back(sandbox, cli, gate, arguments):
    worker = cli.worker(*arguments)
    job = start_a_call(sandbox)
    worker.signal(SIGTERM)
    if not arguments:
        worker.wait_for("finishing").signal(SIGINT)
    assert worker.exit_code() == 0
    job = sandbox.client.get(job.id)
    assert (job.status, job.attempts[0].outcome) == ("queued", "unknown")


def test_cancel_hangs_up_on_the_provider(sandbox, cli, gate):
    worker = cli.worker("--lease", 3600)  # So that only the notification can tell it.
    job = sandbox.client.cancel(start_a_call(sandbox).id)
    assert (job.status, story(job)) == ("cancelled", [("simulated", "cancelled")])
    sandbox.provider.wait_until(lambda: sandbox.provider.calls[0].abandoned)
    worker.wait_for("discarded")
    assert sandbox.client.get(job.id) == job


def test_outputs_that_arrive_after_a_cancel_are_deleted(sandbox, cli, gate, sql):
    worker = cli.worker("--lease", 3600)
    job = start_a_call(sandbox)
    sql("DELETE FROM orchestrator.leases")  # As cancel does, but unannounced: it will upload.
    gate.open()
    worker.wait_for("discarded", job.id).signal(SIGTERM)
    assert worker.exit_code() == 0
    assert stored_files(sandbox) == []


def test_polling_finds_a_job_that_no_notification_announced(sandbox, cli, sql):
    sql("""CREATE FUNCTION orchestrator.pg_notify(text, text) RETURNS void
           LANGUAGE plpgsql AS 'BEGIN END'""")
    for function in ("enqueue_many", "settle"):
        sql(f"ALTER FUNCTION orchestrator.{function} SET search_path = orchestrator, pg_catalog")
    cli.worker()
    for _ in range(2):
        job = sandbox.client.enqueue("a fox", route="text")
        assert sandbox.client.wait(job.id, 8).status == "succeeded"


def test_a_job_moves_to_the_machine_that_serves_its_next_member(sandbox, cli):
    sandbox.apply(routes("a", "b, tier = 1", a="api_key_env = 'A'", b="api_key_env = 'B'"))
    sandbox.simulator.provider("a").script(Reply(), Reply.error(503))
    cli.worker(A="key-a")
    cli.worker(B="key-b")
    jobs = [sandbox.client.wait(sandbox.client.enqueue("a fox").id, 30) for _ in range(2)]
    assert story(jobs[0]) == [("a", "succeeded")]
    assert story(jobs[1]) == [("a", "unavailable"), ("b", "succeeded")]
    assert len({attempt.worker for attempt in jobs[1].attempts}) == 2


def test_a_stale_key_stops_only_its_own_worker(sandbox, cli):
    sandbox.apply(routes("a", "b, tier = 1", a="api_key_env = 'KEY'"))
    sandbox.simulator.provider("a").api_key = "the-good-key"
    good = cli.worker(KEY="the-good-key")
    good.signal(SIGSTOP)
    stale = cli.worker(KEY="the-stale-key")
    ids = enqueue(sandbox.client, 20)
    stale.wait_for("unauthorized", count=20)
    good.signal(SIGCONT)
    assert {story(job)[-1] for job in sandbox.client.as_completed(ids, 30)} == {("a", "succeeded")}


def test_a_key_file_is_read_live(sandbox, cli, tmp_path):
    key_file = tmp_path / "key"
    key_file.write_text("the-old-key\n")
    sandbox.apply(routes("a", a=f"api_key_file = '{key_file}'"))
    sandbox.simulator.provider("a").api_key = "the-new-key"
    worker = cli.worker()
    job = sandbox.client.enqueue("a fox")
    worker.wait_for("unauthorized")
    key_file.write_text("the-new-key\n")
    assert story(sandbox.client.wait(job.id, 30)) == [("a", "unauthorized"), ("a", "succeeded")]


def test_a_secret_that_a_provider_echoes_appears_nowhere(sandbox, cli):
    secret = "sk-Zq8/very+secret0123456789"
    sandbox.apply(routes("a", "b, tier = 1", a="api_key_env = 'KEY'", b="api_key_env = 'KEY'"))
    echo = {"x-request-id": secret}
    sandbox.simulator.provider("a").always(
        Reply.error(500, message="x" * 475 + secret, headers=echo)
    )
    answer = {"choices": [{"message": {"content": f"it is {secret}"}}], "usage": {"key": secret}}
    sandbox.simulator.provider("b").always(Reply(json=answer, headers=echo))
    job = sandbox.client.enqueue("a fox")
    log = cli("worker", "--drain", KEY=secret).stderr
    dump = subprocess.check_output([find_binaries() / "pg_dump", sandbox.database_url], text=True)
    assert sandbox.client.get(job.id).outputs[0].text == "it is [redacted]"
    assert "[redacted]" in log
    assert secret[:8] not in log + dump


def test_a_stopping_worker_no_longer_offers_its_keys(sandbox, cli, gate, sql):
    worker = cli.worker()
    start_a_call(sandbox)
    worker.signal(SIGTERM)
    worker.wait_for("finishing")
    assert sql("SELECT stopped FROM orchestrator.workers") == [{"stopped": True}]


def test_a_second_signal_ends_a_claim_that_is_blocked(sandbox, cli, sql):
    worker = cli.worker()
    sql("SELECT pg_advisory_lock(hashtext('orchestrator.claim'))")
    sandbox.client.enqueue("a fox", route="text")
    waiters = """SELECT 1 FROM pg_stat_activity
                 WHERE wait_event = 'advisory' AND datname = current_database()"""
    while not sql(waiters):
        sql("SELECT pg_sleep(0.02)")
    worker.signal(SIGTERM)
    worker.signal(SIGINT)
    assert worker.popen.wait(20) == 0  # Its connection would give up only after 30 s.
