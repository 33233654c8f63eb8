"""A bad input fails alone, and a bad process is replaced."""

import os
import signal

import pytest

from orchestrator import Stalled
from orchestrator.providers.local import pool, slot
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
        ("picture", "no_output", "failed", "gave an image or bytes, but its route's kind", 1),
        ("limit", "unavailable", "failed", "slow down", 1),
        ("detach", "unavailable", "unknown", "exited with code 1", 3),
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


def test_a_model_that_sorts_its_batch_gives_nobody_anothers_result(sandbox, client, stage):
    stage.apply("max_batch = 2")
    jobs = enqueue(client, "sort b", "sort a")
    sandbox.drain(local="gpu")
    assert stage.batches[0] == ["sort b", "sort a"]
    assert [job.outputs[0].text for job in client.wait_many(jobs)] == ["SORT B", "SORT A"]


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
    jobs = enqueue(client, "hold exit", "stream", "b", "c")
    with sandbox.working(local="gpu"):
        wait_until_queued(client, 2)
        stage.wait_for("batch").go()
        for job in client.wait_many(jobs, 60):
            assert story(job) == [("paid", "succeeded")]


@pytest.mark.parametrize(
    ("model", "words"),
    [
        ("no_such_package.models:Model", "No module named 'no_such_package'"),
        ("transformer:gpt2", "did you mean transformers:gpt2"),
        ("json:Model", "there is no Model in <module 'json' from"),
        ("tests.local.scripted:Awaiting", "must not be async"),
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


def test_jobs_do_not_wait_for_a_slow_reload_unless_they_are_suspects(
    sandbox, client, stage, monkeypatch
):
    monkeypatch.setattr(pool, "AWAIT_RELOAD", 0.2)
    stage.apply("max_batch = 2", paid=True, route="overflow_after = 2\nmax_failover = 0")
    stage.load_orders = [None, "hold"]
    with sandbox.working(local="gpu"):
        until(lambda: [each["state"] for each in processes(client)] == ["idle"])
        guilty, innocent, *others = enqueue(client, "hold exit", *"abc")
        wait_until_queued(client, 2)
        stage.wait_for("batch").go()
        assert [story(job) for job in client.wait_many(others, 60)] == [[("paid", "succeeded")]] * 2
        stage.wait_for("load", 2).go()
        stage.wait_for("batch", 2).go()
        assert story(client.wait(guilty.id, 60)) == [("gpu", "unavailable")]
        assert story(client.wait(innocent.id, 60)) == INNOCENT


def test_a_job_that_crashes_spends_its_attempt_though_part_of_it_was_given_back(
    sandbox, client, stage, monkeypatch
):
    monkeypatch.setattr(pool, "AWAIT_RELOAD", 0)
    stage.apply("max_batch = 2", route="max_failover = 0")
    job = sandbox.worker(local="gpu").process_one(client.enqueue("exit", n=4).id)
    assert story(job) == [("gpu", "unavailable")]


def test_an_open_breaker_takes_back_what_was_claimed(sandbox, client, stage, sql):
    stage.apply(paid=True)
    _, ahead = enqueue(client, "hold", "ahead")
    with sandbox.working(local="gpu"):
        stage.wait_for("batch")
        wait_until_queued(client, 1)
        sql("UPDATE orchestrator.circuits SET probe_at = now() + '1 h', changed_at = now()")
        assert story(client.wait(ahead.id, 60)) == [("paid", "succeeded")]
    assert stage.batches == [["hold"]]


def test_a_bad_input_spends_its_attempts_as_a_probe_too(sandbox, client, stage, sql):
    stage.apply(route="max_failover = 0")
    worker = sandbox.worker(local="gpu")
    worker.process_one(client.enqueue("a").id)
    sql("UPDATE orchestrator.circuits SET probe_at = now()")
    [attempt] = worker.process_one(client.enqueue("throw").id).attempts
    assert ("probe" in attempt.reason, attempt.counted, attempt.repeats) == (True, True, 1)


def test_a_process_killed_for_memory_shrinks_its_batches(sandbox, client, stage):
    stage.apply("max_batch = 4")
    jobs = enqueue(client, "hold", *"abc")
    with sandbox.working(local="gpu"):
        os.kill(stage.wait_for("batch").pid, signal.SIGKILL)
        stage.wait_for("batch", 2).go()
        client.wait_many(jobs, 60)
        client.wait_many(enqueue(client, *"defg"), 60)
    assert list(map(len, stage.batches)) == [4, 1, 1, 1, 1, 2, 2]


def test_results_that_a_later_crash_cut_off_are_made_again(sandbox, client, stage, cli):
    stage.apply(kind="image", route="max_failover = 0")
    large, _ = enqueue(client, "hold picture", "segfault", size="2048x2048")
    worker = cli.worker("--local", "gpu")
    first = stage.wait_for("batch")
    wait_until_queued(client, 1)
    worker.signal(signal.SIGSTOP)
    first.go()
    until(lambda: not is_alive(first.pid))
    worker.signal(signal.SIGCONT)
    stage.wait_for("batch", 3).go()
    assert story(client.wait(large.id, 60)) == INNOCENT


def test_the_pause_before_a_replacement_doubles():
    assert [slot.backoff(faults) for faults in (1, 2, 3, 4, 9, 5000)] == [0.5, 1, 2, 4, 60, 60]


def test_a_model_that_refuses_everything_is_pointed_out(sandbox, client, stage, cli):
    stage.apply()
    with sandbox.working(local="gpu"):
        client.wait_many(enqueue(client, *["reject"] * 5), 60)
        until(lambda: "last 5 requests failed: ValueError" in str(processes(client)))
        assert "requests failed" in " ".join(cli("doctor").stdout.split())
        client.enqueue("a")
        until(lambda: processes(client)[0]["error"] is None)


def test_the_workers_secrets_stay_out_of_errors(client, stage, cli, sql):
    stage.apply()
    stage.load_orders = ["fail"]
    secrets = {"HF_TOKEN": "hf_0123456789abcdef", "CACHE": "redis://me:sesame@cache"}
    worker = cli.worker("--local", "gpu", **secrets).wait_for("cannot load", "[redacted]")
    error = client.wait(client.enqueue("leak").id, 60).error
    assert error.message.endswith("401 for [redacted] at redis://me:[redacted]@cache")
    worker.wait_for("a model raised", count=2)
    assert not [line for line in worker.lines if "hf_0123" in line or "sesame" in line]
