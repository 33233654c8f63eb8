"""Workers with a GPU and workers without, on one queue."""

import signal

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


def test_a_busy_worker_leaves_new_jobs_to_an_idle_one(client, stage, cli):
    stage.apply()
    for _ in range(2):
        cli.worker("--local", "gpu")
    until(lambda: [each["state"] for each in processes(client)] == ["idle", "idle"])
    client.enqueue("hold")
    held = stage.wait_for("batch")
    for prompt in "abc":
        assert client.wait(client.enqueue(prompt).id, 30).status == "succeeded"
    assert held.pid not in [batch.pid for batch in stage.heard("batch")[1:]]


def test_the_default_concurrency_makes_room_for_large_batches(sandbox, client, stage):
    stage.apply("max_batch = 300\nmax_wait = 60")
    enqueue(client, *["a"] * 600)
    sandbox.drain(local="gpu")
    assert list(map(len, stage.batches)) == [300, 300]
