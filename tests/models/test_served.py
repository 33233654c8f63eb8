"""Real weights, through a real worker."""

import re
from pathlib import Path

from PIL import ImageChops

from tests.support.processes import until
from tests.support.samples import left_half_mask, opened, picture, story


def serve(sandbox, model, kind="image", max_batch=4, member=""):
    sandbox.apply(f"""
        [providers.gpu]
        kind = "local"
        model = "{model}"
        max_batch = {max_batch}
        [routes.main]
        kind = "{kind}"
        members = [{{ provider = "gpu"{member} }}]
    """)


def finished(client, *requests):
    jobs = client.wait_many(client.enqueue_many(requests), 900)
    assert [story(job) for job in jobs] == [[("gpu", "succeeded")]] * len(jobs), jobs
    return jobs


def images(client, *requests):
    return [opened(client.read(job.outputs[0])) for job in finished(client, *requests)]


def difference(one, other):
    return max(high for _, high in ImageChops.difference(one, other).getextrema())


def mean_batch(cli):
    """Waits for the worker's next report."""
    [process] = until(lambda: [p for p in cli.json("status")["processes"] if p["state"] == "idle"])
    return process["mean_batch"]


def test_ddpm_draws_into_s3_the_same_alone_or_in_a_batch(s3_sandbox, bucket, bare_cli):
    client, bare_cli.env = s3_sandbox.client, s3_sandbox.env
    serve(s3_sandbox, "diffusers:google/ddpm-cifar10-32", member=", extra_body = { steps = 10 }")
    worker = bare_cli.worker("--local", "gpu")

    [alone] = images(client, {"prompt": "anything", "seed": 7})
    batched = images(client, *({"prompt": "anything", "seed": seed} for seed in (5, 6, 7, 8)))

    assert mean_batch(bare_cli) == 2.5
    assert alone.size == (32, 32)
    assert difference(alone, batched[2]) <= 1
    assert difference(alone, batched[1]) > 50
    assert len(list(bucket.objects.all())) == 5 * 2
    assert "torch" not in Path(f"/proc/{worker.popen.pid}/maps").read_text()
    [process] = bare_cli.json("status")["processes"]
    assert "libtorch" in Path(f"/proc/{process['pid']}/maps").read_text()


def test_a_chat_model_answers_a_batch_and_streams(sandbox, client, cli):
    serve(sandbox, "transformers:HuggingFaceTB/SmolLM2-135M-Instruct", "text")
    story_request = {"prompt": "Tell a story.", "seed": 3, "temperature": 1, "max_tokens": 12}
    streamed = client.enqueue(**story_request)
    cli.worker("--local", "gpu")

    pieces = [event.text for event in client.events(streamed.id, 900) if event.text]
    france, japan, batched = finished(
        client,
        {"prompt": "What is the capital of France?", "max_tokens": 20},
        {"prompt": "What is the capital of Japan?", "max_tokens": 30, "system": "Be brief."},
        story_request,
    )

    assert mean_batch(cli) == 2
    assert "Paris" in france.outputs[0].text and "Tokyo" in japan.outputs[0].text
    assert len(pieces) > 1 and "".join(pieces) == batched.outputs[0].text
    assert batched.warnings == ["the text was cut off at the token limit"]
    assert batched.attempts[0].usage["output_tokens"] == 12


def test_stable_diffusion_takes_a_prompt_an_image_and_a_mask(sandbox, client, cli, tiny_sd):
    serve(sandbox, f"diffusers:{tiny_sd}", member=", extra_body = { steps = 8 }")
    red, mask = picture(size=(64, 64)), left_half_mask((64, 64))
    first = client.enqueue("a fox", seed=1)
    cli.worker("--local", "gpu")
    progress = [event.progress for event in client.events(first.id, 900) if event.progress]
    assert progress and progress == sorted(progress)

    for task in ({}, {"inputs": [red]}, {"inputs": [red], "mask": mask}):
        request = {"prompt": "a fox", "seed": 1, **task}
        [alone] = images(client, request)
        other, batched, _ = images(
            client, request | {"seed": 2}, request, request | {"prompt": "a"}
        )
        assert difference(alone, batched) <= 1 < difference(alone, other)
    assert alone.crop((32, 0, 64, 64)).getcolors() == [(32 * 64, (255, 0, 0))]
    assert len(alone.crop((0, 0, 32, 64)).getcolors(4096)) > 100
    assert mean_batch(cli) > 1.5


def test_generate_runs_a_torchscript_file(sandbox, cli, inverting_script):
    serve(sandbox, f"torchscript:{inverting_script}")
    (cli.cwd / "red.png").write_bytes(picture())
    path = cli("generate", "invert", "--input", "red.png", "--local", "gpu").stdout.strip()
    assert opened((cli.cwd / path).read_bytes()).getcolors() == [(64 * 48, (0, 255, 255))]
    refused = cli("generate", "invert", "--local", "gpu", code=1).stderr
    assert re.search("invalid_request.*needs one input image", refused)


def test_a_peer_draws_with_real_weights_into_s3(s3_sandbox, bucket, bare_cli):
    client = s3_sandbox.client
    s3_sandbox.apply("""
        providers.gpu = { kind = "remote" }
        routes.main.kind = "image"
        routes.main.members = [{ provider = "gpu", extra_body = { steps = 10 } }]
    """)
    _, url = bare_cli.serve(**s3_sandbox.env)
    key = client.create_key(worker="gpu").secret
    model = ("--model", "diffusers:google/ddpm-cifar10-32", "--max-batch", 4)
    bare_cli.start("connect", url, *model, ORCHESTRATOR_WORKER_KEY=key)

    one, same, other = images(client, *({"prompt": "anything", "seed": seed} for seed in (7, 7, 8)))

    assert one.size == (32, 32) and difference(one, same) <= 1 and difference(one, other) > 50
    assert len(list(bucket.objects.all())) == 3 * 2
