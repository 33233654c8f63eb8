"""What becomes of a model's processes and jobs when their worker ends."""

import os
import signal

from tests.local.stage import enqueue, is_alive, wait_until_queued
from tests.support.processes import until
from tests.support.samples import story

INNOCENT = [("gpu", "succeeded")]


def test_nothing_outlives_a_killed_worker(client, stage, cli):
    stage.apply()
    client.enqueue("spawn")
    worker = cli.worker("--local", "gpu")
    spawned = stage.wait_for("spawned")
    family = [spawned.pid, spawned.child, os.getpgid(spawned.pid)]
    assert all(map(is_alive, family))
    worker.signal(signal.SIGKILL)
    until(lambda: not any(map(is_alive, family)))


def test_a_stop_that_signals_every_process_still_finishes_the_jobs(client, stage, cli):
    stage.apply()
    running, ahead, queued = enqueue(client, "hold", "ahead", "queued")
    worker = cli.worker("--local", "gpu")
    held = stage.wait_for("batch")
    wait_until_queued(client, 1)
    worker.signal(signal.SIGTERM)
    os.killpg(os.getpgid(held.pid), signal.SIGTERM)
    worker.wait_for("finishing the jobs")
    held.go()
    assert worker.exit_code() == 0
    assert [story(client.get(job.id)) for job in (running, ahead, queued)] == [INNOCENT] * 2 + [[]]
    assert not is_alive(held.pid)


def test_at_the_end_of_the_grace_period_only_a_started_job_spends_an_attempt(client, stage, cli):
    stage.apply()
    jobs = enqueue(client, "hang", "ahead")
    worker = cli.worker("--local", "gpu", "--grace", "0")
    hung = stage.wait_for("batch")
    wait_until_queued(client, 1)
    worker.signal(signal.SIGTERM)
    assert worker.exit_code() == 0
    assert [[a.outcome for a in client.get(job.id).attempts] for job in jobs] == [["unknown"], []]
    assert not is_alive(hung.pid)


def test_a_stop_does_not_wait_for_a_model_to_load_again(client, stage, cli):
    stage.apply("max_batch = 2")
    stage.load_orders = [None, "hold"]
    enqueue(client, "exit", "a")
    worker = cli.worker("--local", "gpu")
    stage.wait_for("load", 2)
    worker.signal(signal.SIGTERM)
    assert worker.exit_code() == 0
    assert [(job.status, job.attempts) for job in client.list()] == [("queued", [])] * 2


def test_a_model_has_no_arguments_and_can_stop_its_own_processes(sandbox, client, stage):
    stage.apply("timeout = 20", route="max_failover = 0")
    job = sandbox.worker(local="gpu").process_one(client.enqueue("terminate").id)
    assert job.outputs[0].text == f"{-signal.SIGTERM} []"
