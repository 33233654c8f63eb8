"""The example backends, each run as its docstring says."""

import os
import re
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import httpx
import pytest

from tests.support.processes import until
from tests.support.samples import opened

ROOT = Path(__file__).parents[1]
ANN, BOB = {"x-user": "ann"}, {"x-user": "bob"}


@pytest.fixture
def backend(request, sandbox):
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    source = (ROOT / f"examples/{request.param}_backend.py").read_text()
    line = re.search(r"^    ((python|uvicorn) .*)", source, re.MULTILINE)[1]
    program, *arguments = line.replace("8000", str(port)).split()
    command = [sys.executable, *([] if program == "python" else ["-m", program]), *arguments]

    def answers():
        assert process.poll() is None
        with suppress(httpx.ConnectError):
            return http.get("/")

    def order(number, prompt, user):
        if request.param == "django":
            return http.post(f"/orders/{number}", data={"prompt": prompt}, headers=user)
        return http.post("/orders", json={"prompt": prompt, "number": number}, headers=user)

    with (
        subprocess.Popen(command, cwd=ROOT, env=os.environ | sandbox.env) as process,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=60) as http,
    ):
        try:
            until(answers)
            http.order = order
            yield http
        finally:
            process.kill()


@pytest.mark.parametrize("backend", ["fastapi", "django"], indirect=True)
def test_an_order_and_its_job(backend, sandbox, client):
    assert backend.order(1, "a fox", ANN).status_code == 201
    # The enqueue works, and then the order's row is refused.
    assert backend.order(1, "rolled back", ANN).status_code == 409
    assert backend.order(2, "", ANN).status_code == 400
    assert backend.order(2, "a fox", {}).status_code in (400, 422)
    assert [(job.owner, job.prompt) for job in client.list()] == [("ann", "a fox")]
    assert backend.get("/orders/2", headers=ANN).status_code == 404

    assert backend.get("/orders/1", headers=ANN).json() == {"status": "queued", "error": None}
    assert backend.get("/orders/1/image", headers=ANN).status_code == 404
    sandbox.drain()
    assert backend.get("/orders/1", headers=ANN).json()["status"] == "succeeded"
    image = backend.get("/orders/1/image", headers=ANN)
    assert (image.headers["content-type"], opened(image.content).format) == ("image/png", "PNG")
    for path in ("/orders/1", "/orders/1/image"):
        assert backend.get(path, headers=BOB).status_code == 404


@pytest.mark.parametrize("backend", ["fastapi"], indirect=True)
def test_the_service_is_mounted(backend, client):
    backend.order(1, "a fox", ANN)
    key = {"authorization": f"Bearer {client.create_key(owner='ann').secret}"}
    [job] = backend.get("/ai/v1/generations", headers=key).json()["data"]
    assert job["prompt"] == "a fox"
    assert backend.get("/ai/v1/generations", headers=ANN).status_code == 401
