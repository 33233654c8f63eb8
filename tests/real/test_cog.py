"""The `cog` kind against Cog's own server."""

import json
import os
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import httpx
import pytest

from tests.support.s3 import free_port, wait_until_serving
from tests.support.samples import left_half_mask, opened, picture, routes, run, story

MODELS = Path(__file__).parent / "cog_models" / "predict.py"
PAINTER_INPUTS = {"prompt": "string", "width": "integer", "height": "integer"}


def write_schema(folder, inputs, *, streams):
    """`cog build` does this, and needs Docker."""
    properties = {name: {"type": kind} for name, kind in inputs.items()}
    properties |= {name: {"type": "string", "format": "uri"} for name in ("image", "mask")}
    schema = {
        "openapi": "3.0.2",
        "info": {"title": "Cog", "version": "0.1.0"},
        "paths": {"/predictions": {"post": {"x-cog-streaming": streams}}},
        "components": {"schemas": {"Input": {"type": "object", "properties": properties}}},
    }
    (folder / ".cog").mkdir()
    (folder / ".cog" / "openapi_schema.json").write_text(json.dumps(schema))


def until_status(url, wanted):
    while httpx.get(f"{url}/health-check").json()["status"] != wanted:
        pass


@pytest.fixture
def serve(sandbox, tmp_path):
    def start(model, kind, inputs):
        write_schema(tmp_path, inputs, streams=kind == "text")
        port = free_port()
        env = os.environ | {"PORT": str(port), "COG_PREDICT_TYPE_STUB": f"{MODELS}:{model}"}
        env["PATH"] = f"{Path(sys.executable).parent}:{env['PATH']}"
        command = [sys.executable, "-m", "cog.server.http", "--host", "127.0.0.1"]
        process = stack.enter_context(subprocess.Popen(command, cwd=tmp_path, env=env))
        stack.callback(process.terminate)
        wait_until_serving(process, url := f"http://127.0.0.1:{port}")
        until_status(url, "READY")
        entry = f'kind = "cog"\nbase_url = "{url}"'
        member = 'c, supports = ["inputs", "mask"]'
        sandbox.apply(routes(member, kind=kind, route="max_failover = 0", c=entry))
        return url

    with ExitStack() as stack:
        yield start


def test_images(sandbox, serve, cli):
    serve("Painter", "image", PAINTER_INPUTS)
    assert "has no input 'seed'" in cli("doctor").stdout

    job = run(sandbox, "blue", size="96x64", n=3)
    assert [(output.width, output.height) for output in job.outputs] == [(96, 64)] * 3
    assert job.attempts[-1].usage["predict_time"] > 0

    job = run(sandbox, "blue", inputs=[picture("red")], mask=left_half_mask())
    edited = opened(sandbox.client.read(job.outputs[0]))
    assert (edited.getpixel((5, 5)), edited.getpixel((60, 5))) == ((0, 0, 255), (255, 0, 0))

    assert "unknown color specifier" in run(sandbox, "no colour").error.message
    assert "has no input 'seed'" in run(sandbox, "blue", seed=1).error.message


def test_a_cancel_frees_the_model(sandbox, serve):
    url = serve("Painter", "image", PAINTER_INPUTS)
    stuck, later = (sandbox.client.enqueue(prompt) for prompt in ("for ever", "blue"))
    with sandbox.working():
        until_status(url, "BUSY")
        sandbox.client.cancel(stuck.id)
        assert story(sandbox.client.wait(later.id, 30))[-1] == ("c", "succeeded")


def test_text_streams(sandbox, serve, tmp_path):
    serve("Writer", "text", {"prompt": "string"})
    pieces = []
    with sandbox.working():
        for event in sandbox.client.events(sandbox.client.enqueue("a fox").id, 30):
            if event.type == "text":
                pieces.append(event.text)
                (tmp_path / "go-on").touch()
    assert pieces == ["Once ", "a fox"]


def test_a_peer_fronts_it(sandbox, serve, cli):
    model, client = f"cog:{serve('Painter', 'image', PAINTER_INPUTS)}", sandbox.client
    sandbox.apply("""
        providers.pool = { kind = "remote" }
        routes.main = { kind = "image", members = [{ provider = "pool" }] }
    """)
    key = client.create_key(worker="pool").secret
    cli.start("connect", cli.serve()[1], "--model", model, ORCHESTRATOR_WORKER_KEY=key)
    edit = {"prompt": "blue", "inputs": [picture("red")], "mask": left_half_mask()}
    requests = [edit, {"prompt": "blue", "size": "96x64", "n": 3}, {"prompt": "blue", "seed": 1}]

    edited, several, refused = client.wait_many(client.enqueue_many(requests), 60)

    assert opened(client.read(edited.outputs[0])).getpixel((5, 5)) == (0, 0, 255)
    assert [(output.width, output.height) for output in several.outputs] == [(96, 64)] * 3
    assert "has no input 'seed'" in refused.error.message
