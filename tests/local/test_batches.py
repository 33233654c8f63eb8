"""What shares a batch, when it starts, and how far ahead a worker claims."""

import asyncio
import signal

import pytest
from PIL import Image

from orchestrator import AsyncClient, NotFound, WaitTimeout
from tests.local.stage import enqueue, processes, wait_until_queued
from tests.support.processes import until
from tests.support.samples import encode, left_half_mask, opened, picture, story


def test_jobs_of_several_owners_share_batches_and_get_their_own_results(sandbox, client, stage):
    stage.apply("max_batch = 4")
    jobs = client.enqueue_many({"prompt": f"p{n}", "owner": f"u{n % 4}"} for n in range(12))
    sandbox.drain(local="gpu")
    texts = [job.outputs[0].text for job in client.wait_many(jobs)]
    assert texts == [f"P{n}" for n in range(12)]
    assert list(map(len, stage.batches)) == [4, 4, 4]
    assert len(stage.heard("load")) == 1


def test_only_requests_that_can_share_a_call_do(sandbox, client, stage):
    stage.apply("max_batch = 14\nmax_wait = 1", route='allow_params = ["steps"]')
    groups = {
        "a": [{}, {"seed": 1}, {"negative_prompt": "blur", "system": "Be brief."}],
        "b": [{"size": "64x64"}, {"size": "64x64", "seed": 2}],
        "c": [{"size": "64x64", "params": {"steps": 4}}] * 2,
        "d": [{"size": "64x64", "inputs": [picture(size=s)]} for s in [(8, 8), (16, 16)]],
        "e": [{"inputs": [picture("red")]}, {"inputs": [picture("blue")]}],
        "f": [{"inputs": [picture(size=(8, 8))]}],
        "g": [{"inputs": [picture()], "mask": left_half_mask()}],
        "h": [{"max_tokens": 5}],
    }
    client.enqueue_many({"prompt": name, **each} for name, all in groups.items() for each in all)
    sandbox.drain(local="gpu")
    assert sorted(stage.batches) == [[name] * len(all) for name, all in groups.items()]


def test_a_lone_request_starts_at_once_and_one_batch_is_claimed_ahead(sandbox, client, stage, sql):
    stage.apply("max_batch = 3")
    with sandbox.working(local="gpu"):
        client.enqueue("hold")
        first = stage.wait_for("batch")
        jobs = enqueue(client, *(f"hold {n}" for n in range(8)))
        for number, still_queued in [(2, 5), (3, 2)]:
            wait_until_queued(client, 3)
            until(lambda count=still_queued: len(sql("TABLE orchestrator.queue")) <= count)
            assert len(sql("TABLE orchestrator.queue")) == still_queued
            stage.wait_for("batch", number - 1).go()
        stage.wait_for("batch", 3).go()
        stage.wait_for("batch", 4).go()
        client.wait_many(jobs, 60)
    assert first.prompts == ["hold"]
    assert list(map(len, stage.batches)) == [1, 3, 3, 2]


def test_the_next_batch_starts_without_the_worker(client, stage, cli):
    stage.apply("max_batch = 2")
    jobs = enqueue(client, "hold", "a", "b", "c")
    worker = cli.worker("--local", "gpu")
    first = stage.wait_for("batch")
    wait_until_queued(client, 2)
    worker.signal(signal.SIGSTOP)
    first.go()
    assert stage.wait_for("batch", 2).prompts == ["b", "c"]
    worker.signal(signal.SIGCONT)
    assert {job.status for job in client.wait_many(jobs, 60)} == {"succeeded"}


def test_max_wait_holds_a_batch_until_it_is_full(sandbox, client, stage):
    stage.apply('max_batch = 2\nmax_wait = "60s"')
    with sandbox.working(local="gpu"):
        first = client.enqueue("a")
        wait_until_queued(client, 1)
        client.wait_many([first, client.enqueue("b")], 30)
    assert stage.batches == [["a", "b"]]


def test_each_output_is_a_request_with_its_own_seed(sandbox, client, stage):
    stage.apply("max_batch = 3", member="extra_body = { steps = 4 }")
    seeded, unseeded = client.enqueue("seed", n=4, seed=10), client.enqueue("seed", n=4)
    partly = client.enqueue("odd", n=3, seed=0)
    sandbox.drain(local="gpu")
    seeded, unseeded, partly = client.wait_many([seeded, unseeded, partly])
    assert [output.text for output in seeded.outputs] == ["10", "11", "12", "13"]
    assert len({output.text for output in unseeded.outputs}) == 4
    assert max(map(len, stage.batches)) == 3
    assert stage.heard("batch")[0].params[1] == {"seed": 11, "steps": 4}
    assert [output.text for output in partly.outputs] == ["even", "even"]
    assert partly.warnings[0] == "one of 3 outputs failed: ValueError: odd seed"


def test_a_job_cancelled_before_it_starts_never_runs(sandbox, client, stage):
    stage.apply("max_batch = 2")
    with sandbox.working(local="gpu"):
        running = client.enqueue("hold")
        held = stage.wait_for("batch")
        unwanted, wanted = enqueue(client, "unwanted", "wanted")
        wait_until_queued(client, 2)
        client.cancel(unwanted.id)
        client.cancel(running.id)
        wait_until_queued(client, 1)
        held.go()
        assert client.wait(wanted.id, 60).status == "succeeded"
    assert stage.batches == [["hold"], ["wanted"]]
    late = client.get(running.id)
    assert (late.status, late.outputs) == ("cancelled", [])


def test_a_model_can_see_that_a_request_was_cancelled(sandbox, client, stage):
    stage.apply()
    with sandbox.working(local="gpu"):
        job, after = enqueue(client, "plod", "after")
        stage.wait_for("step")
        client.cancel(job.id)

        def step_on():
            stage.heard("step")[-1].go()
            return client.get(after.id).finished

        until(step_on)
    assert len(stage.heard("load")) == 1


def test_a_batch_does_not_wait_behind_one_process_while_another_is_free(sandbox, client, stage):
    stage.apply("processes = 2")
    with sandbox.working(local="gpu"):
        until(lambda: [each["state"] for each in processes(client)] == ["idle", "idle"])
        client.enqueue("hold")
        jobs = enqueue(client, *(f"p{n}" for n in range(30)))
        assert {job.status for job in client.wait_many(jobs, 60)} == {"succeeded"}


def test_reports_reach_the_caller_once_though_the_batch_runs_again(sandbox, client, stage):
    stage.apply("max_batch = 2")
    job, _ = enqueue(client, "hold stream", "reject")
    told = []
    with sandbox.working(local="gpu"):
        for event in client.events(job.id, 60):
            told.append(event)
            if event.text:  # It is held until its text has come, in each of its runs.
                stage.wait_for("batch", 1 + (event.text != "once ")).go()
    job = told[-1].job
    assert [event.text for event in told if event.text] == ["once ", "upon", " a time"]
    assert [event.progress for event in told if event.type == "progress"] == [0.5]
    assert "restart" not in [event.type for event in told]
    assert (job.warnings, job.attempts[0].usage) == (["it is short"], {"output_tokens": 2})


@pytest.mark.parametrize("mode", ["RGB", "RGBA", "L", "LA", "P", "1", "I;16", "CMYK"])
def test_a_picture_is_stored_without_loss(sandbox, client, stage, mode):
    stage.apply(kind="image", route='allow_params = ["mode"]')
    job = client.enqueue("picture", size="300x200", params={"mode": mode})
    [output] = sandbox.worker(local="gpu").process_one(job.id).outputs
    made = Image.linear_gradient("L").resize((300, 200)).convert(mode)
    made = made.convert("RGB") if mode == "CMYK" else made
    stored = opened(client.read(output))
    assert (stored.mode, stored.tobytes()) == (made.mode, made.tobytes())
    assert opened(client.read(output, thumbnail=True)).width == 256


def test_inputs_masks_bytes_and_lists(sandbox, client, stage):
    stage.apply(kind="image")
    deep = encode(Image.new("I;16", (64, 48), 128 * 257))
    clear = encode(Image.new("RGBA", (8, 8), (1, 2, 3, 4)))
    echoed = client.enqueue("echo", inputs=[deep, clear], mask=left_half_mask())
    listed = client.enqueue("jpeg")
    sandbox.drain(local="gpu")
    echoed, listed = client.wait_many([echoed, listed])
    grey, transparent, mask = (opened(client.read(output)) for output in echoed.outputs)
    assert (grey.getpixel((0, 0)), transparent.getpixel((0, 0))) == ((128,) * 3, (1, 2, 3, 4))
    assert (mask.getpixel((0, 0)), mask.getpixel((63, 0))) == (255, 0)
    assert [output.mime_type for output in listed.outputs] == ["image/jpeg", "image/png"]
    assert story(listed) == [("gpu", "succeeded")]


def test_wait_many_keeps_the_order_whatever_ends_first(sandbox, client, stage):
    stage.apply()
    late, failed, early = enqueue(client, "late", "refuse", "early")
    for job in (early, failed):
        sandbox.worker(local="gpu").process_one(job.id)
    with pytest.raises(WaitTimeout):
        client.wait_many([early, late], 0)
    with pytest.raises(NotFound):
        client.wait_many([early], owner="another")
    with pytest.raises(TypeError, match="use `wait`"):
        client.wait_many(early.id)
    wanted = [late, failed.id.upper(), early.id, late]

    async def wait_in_a_loop():
        async with AsyncClient(sandbox.database_url, sandbox.storage_url) as other:
            return await other.wait_many(iter(wanted), 60)

    with sandbox.working(local="gpu"):
        jobs = client.wait_many(iter(wanted), 60)
    assert [job.prompt for job in jobs] == ["late", "refuse", "early", "late"]
    assert [job.status for job in jobs] == ["succeeded", "failed", "succeeded", "succeeded"]
    assert asyncio.run(wait_in_a_loop()) == jobs
    assert client.wait_many([]) == []
