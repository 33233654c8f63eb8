"""Workers with a GPU and workers without, on one queue."""

import signal

from orchestrator.providers.local import pool
from orchestrator.testing import Gate, Reply
from orchestrator.worker import claimer
from tests.local.stage import enqueue, processes, status, wait_until_queued
from tests.support.processes import until
from tests.support.samples import story

ON_GPU, PAID = [("gpu", "succeeded")], [("paid", "succeeded")]


def start_fleet(client, cli):
    with_gpu = cli.worker("--local", "gpu")
    cli.worker()
    return with_gpu


def test_jobs_wait_for_a_gpu_that_is_loading_or_busy(client, stage, cli):
    stage.apply(paid=True)
    stage.load_orders = ["hold"]
    start_fleet(client, cli)
    jobs = enqueue(client, "hold", *"abcdef")
    stage.wait_for("load").go()
    wait_until_queued(client, 1)
    assert "in line" in client.waiting_for(jobs[-1].id)
    stage.wait_for("batch").go()
    assert [story(job) for job in client.wait_many(jobs, 60)] == [ON_GPU] * 7


def test_jobs_spill_after_overflow_after_and_then_come_back(client, stage, cli):
    stage.apply(paid=True, route="overflow_after = 2")
    start_fleet(client, cli)
    until(lambda: status(client)["members"][0]["state"] == "up")
    running, ahead, *rest = enqueue(client, "hold", *"abc")
    for job in client.wait_many(rest, 60):
        assert story(job) == PAID
        assert (job.attempts[0].started_at - job.created_at).total_seconds() >= 2
    stage.wait_for("batch").go()
    jobs = client.wait_many([running, ahead, client.enqueue("later")], 60)
    assert [story(job) for job in jobs] == [ON_GPU] * 3


def test_jobs_spill_once_the_gpus_have_been_gone_a_minute_and_come_back(client, stage, cli, sql):
    stage.apply(paid=True)
    with_gpu = start_fleet(client, cli)
    with_gpu.signal(signal.SIGTERM)
    assert with_gpu.exit_code() == 0
    job = client.enqueue("a")
    assert "get a minute to come back" in client.waiting_for(job.id)
    sql("UPDATE orchestrator.workers SET seen_at = now() - interval '61 s' WHERE stopped")
    assert story(client.wait(job.id, 60)) == PAID

    cli.worker("--local", "gpu").wait_for("loaded a model")
    assert [story(job) for job in client.wait_many(enqueue(client, *"bcd"), 60)] == [ON_GPU] * 3


def test_a_killed_workers_batch_runs_on_another_gpu(client, stage, cli):
    stage.apply("max_batch = 2\nmax_wait = 60", paid=True)
    jobs = enqueue(client, "hold", "a")
    doomed = cli.worker("--local", "gpu", "--lease", "1")
    stage.wait_for("batch")
    cli.worker("--local", "gpu", "--lease", "1")
    doomed.signal(signal.SIGKILL)
    stage.wait_for("batch", 2).go()
    stories = [story(job) for job in client.wait_many(jobs, 60)]
    assert stories == [[("gpu", "worker_lost"), *ON_GPU]] * 2


def test_a_busy_worker_leaves_new_jobs_to_an_idle_one(sandbox, client, stage, monkeypatch):
    monkeypatch.setattr(pool, "HEAD_START", 1000)
    stage.apply()
    with sandbox.working(local="gpu"), sandbox.working(local="gpu"):
        until(lambda: [each["state"] for each in processes(client)] == ["idle", "idle"])
        client.enqueue("hold")
        held = stage.wait_for("batch")
        client.wait_many(enqueue(client, *"abcdefgh"), 30)
    assert held.pid not in [batch.pid for batch in stage.heard("batch")[1:]]


def test_the_default_concurrency_makes_room_for_large_batches(sandbox, client, stage):
    stage.apply("max_batch = 300\nmax_wait = 60")
    enqueue(client, *["a"] * 600)
    sandbox.drain(local="gpu")
    assert list(map(len, stage.batches)) == [300, 300]


def test_calls_to_other_providers_do_not_take_a_models_slots(sandbox, client, stage):
    stage.apply(member='lacks = ["seed"]', paid=True)
    paid = sandbox.simulator.provider("paid")
    paid.always(Reply(gate=Gate()))
    enqueue(client, *["slow"] * 300, seed=1)
    with sandbox.working(local="gpu"):
        paid.wait_for_calls(256)
        assert story(client.wait(client.enqueue("a").id, 60)) == ON_GPU
        assert len(client.list(status="running", limit=1000)) == 256


def test_room_for_jobs_starts_a_claim_with_no_poll(sandbox, client, stage, monkeypatch):
    monkeypatch.setattr(claimer, "BLOCKED_POLL", 1000)
    monkeypatch.setattr(claimer, "IDLE_POLL", 1000)
    stage.apply("max_batch = 2", member='lacks = ["seed"]', paid=True)
    with sandbox.working(local="gpu"):
        client.wait_many(enqueue(client, *["local"] * 200), 60)
    with sandbox.working(concurrency=2):
        client.wait_many(enqueue(client, *["paid"] * 200, seed=1), 60)
