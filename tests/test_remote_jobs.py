"""Jobs that are submitted and then polled are bought once, whatever happens to their workers."""

from itertools import pairwise
from pathlib import Path
from signal import SIGCONT, SIGKILL, SIGSTOP, SIGTERM
from uuid import uuid4

import pytest

from orchestrator import Stalled
from orchestrator.db import leases, remote
from orchestrator.domain.lease import HandedBack, RemoteJob, Submission
from orchestrator.testing import Gate, Reply
from tests.support.by_hand import PERIOD
from tests.support.polled import MEMBER, after_more_polls, until_saved, use_replicate
from tests.support.samples import enqueue, picture, routes, run, stored_files, story


def test_a_kill_mid_poll_and_then_a_store_outage_end_in_one_submit_and_one_image(
    s3_sandbox, bare_cli, store_proxy, bucket
):
    server, gate = use_replicate(s3_sandbox)
    doomed = bare_cli.worker("--lease", 1)
    job = s3_sandbox.client.enqueue("a fox")
    until_saved(s3_sandbox, server)
    heir = bare_cli.worker("--lease", 1)
    doomed.signal(SIGKILL)
    heir.wait_for("resumed", job.id)
    store_proxy.cut()
    gate.open()
    heir.wait_for("retrying", "uploading")
    store_proxy.mend()

    job = s3_sandbox.client.wait(job.id, 30)
    [output] = job.outputs
    assert (story(job), len(server.calls)) == ([("r", "succeeded")], 1)
    assert s3_sandbox.client.read(output) == picture("blue")
    stored = [item.key for item in bucket.objects.all()]
    assert stored == [f"app/{output.key}", f"app/{output.thumbnail_key}"]


def test_a_worker_killed_during_a_store_outage_loses_no_result(s3_sandbox, bare_cli, store_proxy):
    server, gate = use_replicate(s3_sandbox)
    doomed = bare_cli.worker("--lease", 1)
    job = s3_sandbox.client.enqueue("a fox")
    until_saved(s3_sandbox, server)
    store_proxy.cut()
    gate.open()
    doomed.wait_for("retrying", "uploading").signal(SIGKILL)
    store_proxy.mend()
    bare_cli("worker", "--drain", "--lease", 1)
    assert (story(s3_sandbox.client.get(job.id)), len(server.calls)) == ([("r", "succeeded")], 1)


def test_sigterm_hands_back_polled_jobs_which_keep_their_slots_and_go_first(sandbox, cli):
    server, gate = use_replicate(sandbox, "max_concurrency = 3")
    old = cli.worker("--lease", 3600)
    ids = enqueue(sandbox.client, 5)
    server.wait_for_calls(3)
    old.signal(SIGTERM)
    assert old.exit_code() == 0
    sandbox.apply(
        routes(MEMBER, kind="image", route="max_n = 2", r='kind = "replicate"\nmax_concurrency = 3')
    )

    new = cli.worker().wait_for("resumed", count=3)
    assert len(server.calls) == 3
    gate.open()
    jobs = list(sandbox.client.as_completed(ids, 30))
    assert ([story(job) for job in jobs], len(server.calls)) == ([[("r", "succeeded")]] * 5, 5)
    assert all(f"-{new.popen.pid}-" in job.attempts[0].worker for job in jobs)


@pytest.mark.parametrize("ending", ["cancel", "sigterm"])
def test_a_submit_in_flight_is_seen_through_so_that_its_job_is_known(sandbox, cli, ending):
    server, _ = use_replicate(sandbox)
    accept = Gate()
    server.always(Reply(submit_gate=accept, gate=Gate()))
    worker = cli.worker()
    job = sandbox.client.enqueue("a fox")
    server.wait_for_calls(1)
    if ending == "cancel":
        sandbox.client.cancel(job.id)
    worker.signal(SIGTERM)
    worker.wait_for("finishing")
    accept.open()
    assert worker.exit_code() == 0
    if ending == "cancel":
        assert server.jobs[0].cancelled
    else:
        assert sandbox.client.get(job.id).attempts[0].request_id == server.jobs[0].id


def test_a_frozen_worker_neither_cancels_nor_stores_what_another_has_resumed(sandbox, cli):
    server, gate = use_replicate(sandbox)
    frozen = cli.worker("--lease", 1)
    job = sandbox.client.enqueue("a fox")
    until_saved(sandbox, server)
    frozen.signal(SIGSTOP)
    cli.worker("--lease", 1).wait_for("resumed")
    frozen.signal(SIGCONT)
    frozen.wait_for("discarded").signal(SIGTERM)
    assert frozen.exit_code() == 0
    gate.open()
    job = sandbox.client.wait(job.id, 30)
    assert (story(job), len(server.calls)) == ([("r", "succeeded")], 1)
    assert stored_files(sandbox) == [job.outputs[0].key, job.outputs[0].thumbnail_key]


def test_a_resumed_finalize_whose_answer_is_lost_keeps_its_objects(sandbox, cli, database_proxy):
    server, gate = use_replicate(sandbox)
    job = sandbox.client.enqueue("a fox")
    with sandbox.working():
        server.wait_for_calls(1)
    database_proxy.lose_answer(b'"outcome"')
    gate.open()
    cli("worker", "--drain")
    assert database_proxy.lost_an_answer.is_set()
    [output] = sandbox.client.get(job.id).outputs
    assert stored_files(sandbox) == [output.key, output.thumbnail_key]


def test_a_result_is_fetched_during_an_outage_of_the_database(sandbox, cli, database_proxy):
    server, _ = use_replicate(sandbox)
    accept = Gate()
    server.always(Reply(submit_gate=accept))
    worker = cli.worker()
    job = sandbox.client.enqueue("a fox")
    server.wait_for_calls(1)
    database_proxy.cut()
    accept.open()
    worker.wait_for("retrying", "saving remote jobs")
    server.wait_until(lambda: server.jobs[0].polls)
    database_proxy.mend()
    assert story(sandbox.client.wait(job.id, 30)) == [("r", "succeeded")]


def test_a_repeated_save_disowns_nothing_that_another_worker_polls(sandbox, by_hand, sql):
    use_replicate(sandbox)
    enqueue(sandbox.client, 1)
    [lease] = by_hand.claim()

    def save(remote_id):
        fields = lease.id, lease.token, lease.attempt, "r", lease.key_id
        return by_hand.pool.run(remote.save([Submission(*fields, 0, RemoteJob(id=remote_id))]))

    assert save("first") == save("first") == []
    stale = HandedBack(lease.model_copy(update={"token": str(uuid4())}))
    assert by_hand.pool.run(leases.hand_back([stale, HandedBack(lease)])) == [0]
    assert save("first") == save("late") == [0]
    assert sql("SELECT remote_id FROM orchestrator.unwanted") == [{"remote_id": "late"}]
    assert sandbox.client.get(lease.id).attempts[0].request_id == "first"


class TestUnheld:
    @pytest.fixture
    def left(self, sandbox, monkeypatch):
        """A job that runs at its provider, with no worker."""
        self.server, self.gate = use_replicate(sandbox, "api_key_env = 'KEY'", "b, tier = 1")
        job = sandbox.client.enqueue("a fox")
        monkeypatch.setenv("KEY", "the-first-key")
        with sandbox.working(lease=1):
            self.server.wait_for_calls(1)
        return job

    def test_a_result_is_taken_however_late(self, sandbox, sql, left):
        sql("UPDATE orchestrator.leases SET started_at = now() - interval '45 min'")
        self.gate.open()
        assert story(sandbox.worker().process_one(left.id)) == [("r", "succeeded")]

    def test_run_timeout_counts_from_the_submit(self, sandbox, sql, left):
        sql("UPDATE orchestrator.leases SET started_at = now() - interval '31 min'")
        job = sandbox.worker().process_one(left.id)
        assert story(job) == [("r", "timeout"), ("b", "succeeded")]
        assert job.attempts[0].latency_ms > 31 * 60_000
        assert self.server.jobs[0].cancelled

    def test_a_new_key_resumes_it_once_no_worker_has_the_old(self, sandbox, left, monkeypatch):
        monkeypatch.setenv("KEY", "the-second-key")
        self.server.api_key = "the-second-key"
        self.gate.open()
        sandbox.drain()
        assert story(sandbox.client.get(left.id)) == [("r", "succeeded")]

    def test_the_old_key_stays_secret_from_a_worker_that_never_had_it(self, sandbox, monkeypatch):
        server, gate = use_replicate(sandbox, "api_key_env = 'KEY'", route="max_failover = 0")
        monkeypatch.setenv("KEY", old := "r8_0123456789abcdefghij")
        server.always(Reply(gate=gate, result={"status": "failed", "error": f"no use of {old}."}))
        job = sandbox.client.enqueue("a fox")
        with sandbox.working():
            server.wait_for_calls(1)
        monkeypatch.setenv("KEY", "the-second-key")
        gate.open()
        assert sandbox.worker().process_one(job.id).error.message.endswith("no use of [redacted].")

    def test_a_worker_for_other_routes_leaves_it(self, sandbox, sql, left):
        sandbox.drain(routes=["image"])
        assert sql("SELECT token FROM orchestrator.leases") == [{"token": None}]

    def test_waiting_for_a_worker_is_no_crash(self, sandbox, sql, by_hand, left):
        sql("UPDATE orchestrator.leases SET expires_at = now(), duration = '0 s'")
        query = leases.take_expired(str(uuid4()), PERIOD, [], None, False)
        assert [lease.polled.crashes for lease in by_hand.pool.run(query).leases] == [0]

    def test_it_moves_on_when_its_provider_is_of_another_kind_now(self, sandbox, left):
        sandbox.apply(routes("r", kind="image"))
        self.gate.open()
        sandbox.drain()
        assert story(sandbox.client.get(left.id))[0] == ("r", "worker_lost")

    def test_without_its_key_it_waits_until_run_timeout(self, sandbox, sql, left, monkeypatch):
        monkeypatch.delenv("KEY")
        sql("DELETE FROM orchestrator.workers")
        with pytest.raises(Stalled, match="running at r, and no worker has its key"):
            sandbox.drain()
        sql("UPDATE orchestrator.leases SET started_at = now() - interval '31 min'")
        with sandbox.working():
            assert story(sandbox.client.wait(left.id, 30)) == [
                ("r", "worker_lost"),
                ("b", "succeeded"),
            ]
        assert len(sql("SELECT * FROM orchestrator.unwanted")) == 1

    def test_a_job_that_keeps_killing_workers_is_given_up(self, sandbox, sql, left):
        sql("UPDATE orchestrator.leases SET crashes = 5, token = gen_random_uuid()")
        self.server.always(Reply())
        sandbox.drain()
        first, _ = sandbox.client.get(left.id).attempts
        assert (first.outcome, first.error.message) == (
            "unknown",
            "6 workers died while they polled it",
        )
        assert self.server.jobs[0].cancelled


def test_a_key_that_changes_mid_poll_is_taken_up_and_both_stay_secret(sandbox, tmp_path):
    (tmp_path / "key").write_text("the-old-key-0")
    sandbox.apply(routes(MEMBER, r=f"kind = 'replicate'\napi_key_file = '{tmp_path}/key'"))
    server, gate = sandbox.simulator.provider("r"), Gate()
    server.always(Reply(gate=gate, text="the-old-key-0, or the-new-key-0"))
    job = sandbox.client.enqueue("a fox")
    with sandbox.working():
        until_saved(sandbox, server)
        server.api_key = "the-new-key-0"
        gate.open()
        (tmp_path / "key").write_text("the-new-key-0")
        job = sandbox.client.wait(job.id, 30)
    assert (story(job), job.outputs[0].text) == ([("r", "succeeded")], "[redacted], or [redacted]")


def test_a_worker_whose_key_is_revoked_passes_the_job_on(sandbox, cli):
    server, gate = use_replicate(sandbox, "api_key_env = 'KEY'")
    cli.worker(KEY="the-old-key")
    job = sandbox.client.enqueue("a fox")
    until_saved(sandbox, server)
    cli.worker(KEY="the-new-key")
    server.api_key = "the-new-key"
    gate.open()
    assert story(sandbox.client.wait(job.id, 30)) == [("r", "succeeded")]


def test_another_accounts_worker_does_not_take_the_job_for_lost(sandbox, cli):
    server, gate = use_replicate(sandbox, "api_key_env = 'KEY'")
    first = cli.worker(KEY="account-a")
    job = sandbox.client.enqueue("a fox")
    until_saved(sandbox, server)
    unknown = Reply(status=404, json={})
    server.intercept = lambda c: unknown if "account-b" in c.headers["Authorization"] else None
    other = cli.worker(KEY="account-b")
    first.signal(SIGTERM)
    other.wait_for("handed back")
    gate.open()
    cli.worker(KEY="account-a")
    assert story(sandbox.client.wait(job.id, 30)) == [("r", "succeeded")]


def test_a_resumed_job_needs_no_input(sandbox):
    server, gate = use_replicate(sandbox)
    sandbox.apply(routes(f"{MEMBER}, supports = ['inputs']", kind="image", r="kind = 'replicate'"))
    job = sandbox.client.enqueue("a fox", inputs=[picture()])
    with sandbox.working():
        server.wait_for_calls(1)
    [stored] = stored_files(sandbox)
    (Path(sandbox.storage_url) / stored).unlink()
    gate.open()
    assert story(sandbox.worker().process_one(job.id)) == [("r", "succeeded")]


def test_polls_stand_back_together_after_a_rate_limit(sandbox):
    server, _ = use_replicate(sandbox)
    limits = [Reply.error(429, headers={"Retry-After": "1"})]
    with sandbox.working():
        enqueue(sandbox.client, 1)
        until_saved(sandbox, server)
        server.intercept = lambda call: limits.pop() if limits else None
        after_more_polls(server, server.jobs[0])
    assert any(b.received_at - a.received_at >= 1 for a, b in pairwise(server.other_calls))


def test_a_key_in_a_returned_link_is_not_saved(sandbox, sql, monkeypatch):
    monkeypatch.setenv("KEY", key := "a-key-0123456789")
    sandbox.apply(
        routes('b, model = "flux-2-pro"', kind="image", b="kind = 'bfl'\napi_key_env = 'KEY'")
    )
    server = sandbox.simulator.provider("b")

    def submit(call):
        job = server.protocol.accept(call, Reply())
        link = f"{server.base_url}/get_result?id={job.id}&key={key}"
        return Reply(json={"id": job.id, "polling_url": link})

    server.always(submit)
    assert run(sandbox).status == "succeeded"
    [saved] = sql("SELECT remote_jobs::text FROM orchestrator.calls")
    assert "key=[redacted]" in saved["remote_jobs"]
