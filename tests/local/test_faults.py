"""A bad input fails alone, and a bad process is replaced."""

import os
import signal

import pytest

from orchestrator import Stalled
from orchestrator.providers.local.memory import Memory
from tests.local.stage import enqueue, is_alive, processes, status, wait_until_queued
from tests.support.processes import until
from tests.support.samples import story

INNOCENT = [("gpu", "succeeded")]


@pytest.mark.parametrize(
    ("prompt", "code", "outcome", "words", "loads"),
    [
        ("refuse", "invalid_request", "failed", "KeyError: 'no such style'", 1),
        ("reject", "invalid_request", "failed", "ValueError: out of memory is not", 1),
        ("forbid", "content_policy", "failed", "not allowed", 1),
        ("throw", "unavailable", "failed", "RuntimeError: the kernel failed", 1),
        ("skip", "unavailable", "failed", "gave 0 results for 1 requests", 1),
        ("number", "bad_output", "failed", "a PIL image, not int", 1),
        ("exit", "unavailable", "unknown", "exited with code 3", 3),
        ("segfault", "unavailable", "unknown", "signal 11", 3),
        ("sigkill", "unavailable", "unknown", "lack of memory", 3),
        ("spoil", "unavailable", "failed", "device-side assert", 3),
        ("hang", "timeout", "unknown", "nor reported progress for 2 s", 3),
    ],
)
def test_a_bad_input_fails_alone(sandbox, client, stage, prompt, code, outcome, words, loads):
    stage.apply("max_batch = 5\ntimeout = 2", route="max_failover = 0")
    jobs = enqueue(client, "a", "b", prompt, *"cdefgh")
    sandbox.drain(local="gpu")
    jobs = client.wait_many(jobs)
    [attempt] = jobs.pop(2).attempts
    assert (attempt.error.code, attempt.outcome) == (code, outcome)
    assert words in attempt.error.message
    assert [story(job) for job in jobs] == [INNOCENT] * 8
    assert [job.outputs[0].text for job in jobs] == list("ABCDEFGH")
    assert prompt in stage.batches[0]
    assert len(stage.heard("load")) == loads
    assert not any(is_alive(event.pid) for event in stage.heard("load"))


def test_a_batch_that_raises_is_halved(sandbox, client, stage):
    stage.apply("max_batch = 8")
    enqueue(client, *"abcde", "reject", *"fg")
    sandbox.drain(local="gpu")
    assert sorted(map(len, stage.batches)) == [1, 1, 2, 2, 4, 4, 8]


def test_a_few_bad_inputs_and_their_retries_leave_the_breaker_closed(sandbox, client, stage, sql):
    stage.apply(route="max_failover = 1")
    jobs = enqueue(client, *(f"throw {n}" for n in range(4)))
    sandbox.drain(local="gpu")
    assert [len(job.attempts) for job in client.wait_many(jobs)] == [2] * 4
    assert sql("SELECT state, changed_at FROM orchestrator.breakers") == [
        {"state": "closed", "changed_at": None}
    ]


def test_a_model_that_fails_for_everyone_opens_the_breaker(sandbox, client, stage, sql):
    stage.apply(paid=True)
    jobs = enqueue(client, *(f"throw {n}" for n in range(30)))
    sandbox.drain(local="gpu")
    assert {job.status for job in client.wait_many(jobs)} == {"succeeded"}
    assert sql("SELECT provider FROM orchestrator.breakers WHERE state = 'open'") == [
        {"provider": "gpu"}
    ]
    assert len(stage.batches) < 20


def test_running_out_of_memory_shrinks_the_batches_of_that_shape(sandbox, client, stage):
    stage.apply("max_batch = 8", fits=3)
    with sandbox.working(local="gpu"):
        jobs = client.wait_many(enqueue(client, *["large"] * 16, size="2048x2048"), 60)
        large = list(map(len, stage.batches))
        client.wait(client.enqueue("small").id, 60)
        client.wait_many(enqueue(client, *["small"] * 8), 60)
    assert [story(job) for job in jobs] == [INNOCENT] * 16
    # Each size fails twice at most, since the next batch may have been sent ahead.
    assert large[0] == 8 and large.count(8) <= 2 and large.count(4) <= 2
    assert large[-6:] == [2] * 6
    assert len(stage.batches[-1]) == 8
    assert len(stage.heard("load")) == 1


def test_a_shrunk_batch_grows_again_and_a_request_that_fits_nowhere_shrinks_nothing():
    memory = Memory()
    for size in (8, 8, 4):
        memory.ran_out("shape", size)
    sizes = []
    for _ in range(200):
        sizes.append(memory.batch_size("shape", 8))
        memory.fitted("shape", sizes[-1])
    assert (sizes[:32], sorted(set(sizes))) == ([2] * 32, [2, 3, 5, 8])
    for size in (8, 4, 2, 1):
        memory.ran_out("other", size)
    assert memory.batch_size("other", 8) == 8


def test_a_request_that_does_not_fit_alone_goes_to_the_next_tier(sandbox, client, stage):
    stage.apply(kind="image", paid=True, fits=0)
    job = sandbox.worker(local="gpu").process_one(client.enqueue("a", size="1024x1024").id)
    assert story(job) == [("gpu", "unavailable"), ("paid", "succeeded")]
    assert "out of memory" in job.attempts[0].error.message


def test_a_slow_model_that_reports_progress_is_not_hung_until_run_timeout(sandbox, client, stage):
    stage.apply("timeout = 2\nrun_timeout = 4", route="max_failover = 0")
    job = client.enqueue("plod")

    def step_on():
        stage.heard("step")[-1].go()
        return client.get(job.id).error

    with sandbox.working(local="gpu"):
        stage.wait_for("step")
        assert "run_timeout of 4 s" in until(step_on).message


def test_a_process_that_is_killed_when_idle_costs_no_attempt(sandbox, client, stage):
    stage.apply()
    with sandbox.working(local="gpu"):
        client.wait(client.enqueue("a").id, 60)
        os.kill(stage.wait_for("load").pid, signal.SIGSTOP)
        job = client.enqueue("b")
        until(lambda: [each["state"] for each in processes(client)] == ["working"])
        os.kill(stage.wait_for("load").pid, signal.SIGKILL)
        assert story(client.wait(job.id, 60)) == INNOCENT


@pytest.mark.parametrize(
    ("order", "words"),
    [("fail", "FileNotFoundError: weights.bin"), ("crash", "code 7"), ("hold", "load_timeout")],
)
def test_a_model_that_cannot_load_is_down_until_it_can(sandbox, client, stage, cli, order, words):
    stage.apply(paid=True, entry="load_timeout = 5")
    stage.load_orders = [order] * 1000
    with sandbox.working(local="gpu"):
        spilled = client.wait(client.enqueue("a").id, 60)
        assert story(spilled) == [("paid", "succeeded")]
        assert words in spilled.attempts[0].reason
        until(lambda: any(words in (each["error"] or "") for each in processes(client)))
        assert "down: its model cannot be loaded" in " ".join(cli("status").stdout.split())
        assert words in " ".join(cli("doctor", code=1).stdout.split())
        stage.load_orders = []
        until(lambda: status(client)["members"][0]["state"] == "up")
        assert story(client.wait(client.enqueue("b").id, 60)) == INNOCENT


def test_claimed_jobs_go_back_unspent_where_the_replacement_cannot_load(sandbox, client, stage):
    stage.apply("max_batch = 2", paid=True, route="max_failover = 0")
    stage.load_orders = [None, *["fail"] * 1000]
    jobs = enqueue(client, "hold exit", "a", "b", "c")
    with sandbox.working(local="gpu"):
        wait_until_queued(client, 2)
        stage.wait_for("batch").go()
        for job in client.wait_many(jobs, 60):
            assert [(a.provider, a.counted) for a in job.attempts] == [
                ("gpu", False),
                ("paid", True),
            ]


@pytest.mark.parametrize(
    ("model", "words"),
    [
        ("no_such_package.models:Model", "No module named 'no_such_package'"),
        ("json:Model", "has no attribute 'Model'"),
        ("json:JSONDecoder", "not a subclass of orchestrator.LocalModel"),
        ("tests.local.scripted:Scripted", "missing 1 required positional argument: 'stage'"),
    ],
)
def test_a_drain_ends_with_the_reason_that_a_model_cannot_load(sandbox, stage, model, words):
    sandbox.apply(f"""
        providers.gpu = {{ kind = "local", model = "{model}", devices = "cpu" }}
        routes.main = {{ kind = "text", members = [{{ provider = "gpu" }}] }}
    """)
    job = sandbox.client.enqueue("a")
    with pytest.raises(Stalled, match=words):
        sandbox.drain(local="gpu")
    job = sandbox.client.get(job.id)
    assert (job.status, job.attempts) == ("queued", [])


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
    attempts = [client.get(job.id).attempts[0] for job in jobs]
    assert [(a.outcome, a.counted) for a in attempts] == [("unknown", True), ("failed", False)]
    assert not is_alive(hung.pid)
