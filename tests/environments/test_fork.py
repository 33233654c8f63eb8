"""Clients that were made before a fork, under real gunicorn."""

import json
import os
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from itertools import combinations
from pathlib import Path

import httpx
import pytest

from tests.support.processes import until

ROOT = Path(__file__).parents[2]
MODULE = "tests.environments.preloaded"
FORKED_WORKER = """
import multiprocessing
from orchestrator import Client, Worker
from orchestrator.providers.local import pictures
from orchestrator.providers.local.wire import Pixels
from tests.support.samples import picture

def work():
    assert Worker().process_one(job.id).outputs[0].thumbnail_key
    assert pictures.to_png(Pixels(1, 1, 3, b"rgb")).startswith(b"\\x89PNG")

job = Client().enqueue("a fox", route="image", inputs=[picture()])
child = multiprocessing.get_context("fork").Process(target=work, daemon=True)
child.start()
child.join(60)
child.kill()
raise SystemExit(child.exitcode != 0)
"""


@contextmanager
def gunicorn(folder, env):
    """Gives its process, its URL, and the one socket that its processes are meant to share."""
    with socket.create_server(("127.0.0.1", 0)) as door:
        options = (
            f"--preload --workers=2 --timeout=60 --no-control-socket --bind=fd://{door.fileno()}"
        )
        with subprocess.Popen(
            [
                sys.executable,
                "-m",
                "gunicorn",
                *options.split(),
                f"-cpython:{MODULE}",
                f"{MODULE}:app",
            ],
            cwd=folder,
            env=os.environ | env | {"PYTHONPATH": str(ROOT)},
            pass_fds=[door.fileno()],
            start_new_session=True,
        ) as process:
            try:
                url = f"http://127.0.0.1:{door.getsockname()[1]}"
                yield process, url, f"socket:[{os.fstat(door.fileno()).st_ino}]"
            finally:
                os.killpg(process.pid, signal.SIGKILL)


def sockets_of(pid):
    found = set()
    for descriptor in Path(f"/proc/{pid}/fd").iterdir():
        with suppress(FileNotFoundError):
            found.add(str(descriptor.readlink()))
    return {name for name in found if name.startswith("socket:")}


def check(answer):
    assert (answer["starts"], answer["refusal"]) == (
        ["PNG", "PNG"],
        "input 1 is damaged or cut short",
    )
    return answer["pid"]


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
@pytest.mark.parametrize("used", ["", "yes"], ids=["unused", "used"])
def test_parent_and_children_all_work_and_share_no_socket(s3_sandbox, tmp_path, used):
    env, written = s3_sandbox.env | {"USE_BEFORE_THE_FORK": used}, tmp_path / "parent.json"
    with (
        s3_sandbox.working(),
        gunicorn(tmp_path, env) as (parent, url, door),
        ThreadPoolExecutor(2) as threads,
    ):
        children = set()
        while len(children) < 2:
            children |= set(threads.map(lambda _: check(httpx.get(url, timeout=60).json()), "ab"))
        for pair in combinations([parent.pid, *children], 2):
            assert set.intersection(*map(sockets_of, pair)) == {door}

        parent.send_signal(signal.SIGHUP)
        until(lambda: written.exists() and written.read_text())
        assert check(json.loads(written.read_text())) == parent.pid
        until(lambda: check(httpx.get(url, timeout=60).json()) not in children)


def test_a_worker_in_a_fork_of_a_process_that_has_handled_images(sandbox):
    subprocess.run(
        [sys.executable, "-c", FORKED_WORKER], cwd=ROOT, env=os.environ | sandbox.env, check=True
    )
