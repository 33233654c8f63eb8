"""Where a model's processes run, how many there are, and what `status` says of them."""

import os
import subprocess
import sys

import pytest

from orchestrator import ConfigError
from orchestrator.providers.local import devices
from tests.local.stage import MODEL, enqueue, is_alive, processes, wait_until_queued
from tests.support.processes import until
from tests.support.samples import story


def states(client):
    return [process["state"] for process in processes(client)]


def pins(stage):
    return sorted((e.device, e.environment["CUDA_VISIBLE_DEVICES"]) for e in stage.heard("load"))


@pytest.fixture
def nvidia_smi(tmp_path, monkeypatch):
    def install(script):
        (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / "nvidia-smi").chmod(0o755)

    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    return install


def test_processes_are_spread_over_devices_and_pinned(sandbox, client, stage, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(13))
    stage.apply('devices = ["cuda:1", 3]\nprocesses = 3')
    with sandbox.working(local="gpu"):
        until(lambda: states(client) == ["idle"] * 3)
        assert [each["device"] for each in processes(client)] == ["cuda:1", "cuda:3", "cuda:1"]
    assert pins(stage) == [("cuda", "1"), ("cuda", "1"), ("cuda", "3")]
    environment = stage.wait_for("load").environment
    assert environment["CUDA_DEVICE_ORDER"] == "PCI_BUS_ID"
    assert environment["OMP_NUM_THREADS"] == "4"


def test_each_gpu_that_is_found_gets_a_process(sandbox, client, stage, nvidia_smi):
    nvidia_smi("echo 'GPU 0: A (UUID: GPU-1)'; echo '  MIG 1g'; echo 'GPU 1: A (UUID: GPU-2)'")
    stage.apply("# devices are found")
    with sandbox.working(local="gpu"):
        until(lambda: states(client) == ["idle"] * 2)
    assert pins(stage) == [("cuda", "0"), ("cuda", "1")]


@pytest.mark.parametrize(
    ("visible", "names", "found"),
    [
        ("2, 5", None, [("cuda:0", "2"), ("cuda:1", "5")]),
        ("2,5", ["cuda:1", "cpu"], [("cuda:1", "5"), ("cpu", "")]),
        ("GPU-ab,MIG-cd", ["cuda"], [("cuda:0", "GPU-ab"), ("cuda:1", "MIG-cd")]),
        ("0,-1,2", None, [("cuda:0", "0")]),
        ("", None, [("cpu", "")]),
        ("0", ["mps"], [("mps", "")]),
    ],
)
def test_a_worker_keeps_to_the_gpus_that_it_was_given(monkeypatch, visible, names, found):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert devices.find(names) == found
    with pytest.raises(ConfigError, match="there is no device cuda:2 in CUDA_VISIBLE_DEVICES"):
        devices.find(["cuda:2"])


def test_a_broken_driver_does_not_mean_the_cpu(stage, client, cli, nvidia_smi):
    nvidia_smi("echo 'Driver/library version mismatch'; exit 18")
    stage.apply("# devices are found")
    client.enqueue("a")
    assert "version mismatch" in cli("worker", "--local", "gpu", "--drain", code=1).stderr
    assert stage.events == []


def test_status_follows_a_process_and_nothing_is_claimed_until_it_is_ready(client, stage, cli):
    stage.apply("max_batch = 2")
    stage.load_orders = ["hold"]
    jobs = enqueue(client, "a", "b", "c", "hold", "d")
    cli.worker("--local", "gpu")
    loading = stage.wait_for("load")
    until(lambda: states(client) == ["loading"])
    assert "not loaded yet" in client.waiting_for(jobs[0].id)
    assert {job.status for job in client.list()} == {"queued"}

    loading.go()
    held = stage.wait_for("batch", 2)
    until(lambda: [(p["served"], p["queue_depth"]) for p in processes(client)] == [(2, 1)])
    assert states(client) == ["working"]
    held.go()
    until(lambda: states(client) == ["idle"])
    [process] = cli.json("status")["processes"]
    facts = {"provider": "gpu", "pid": loading.pid, "device": "cpu", "served": 5, "mean_batch": 1.7}
    assert process.items() >= facts.items()
    assert f"gpu {loading.pid} cpu 5 1.7 0 idle" in " ".join(cli("status").stdout.split())
    assert "has its model loaded" in cli("doctor").stdout


def test_a_range_grows_under_backlog_and_unloads_when_idle(sandbox, client, stage):
    stage.apply("processes = [0, 2]\nidle_timeout = 0.5")
    with sandbox.working(local="gpu"):
        jobs = enqueue(client, "hold 1", "hold 2", "hold 3", "hold 4", "a")
        first, second = stage.wait_for("batch"), stage.wait_for("batch", 2)
        assert first.pid != second.pid
        wait_until_queued(client, 1)
        for number in range(1, 5):
            stage.wait_for("batch", number).go()
        assert [story(job) for job in client.wait_many(jobs, 60)] == [[("gpu", "succeeded")]] * 5
        until(lambda: states(client) == [])
        assert not is_alive(first.pid) and not is_alive(second.pid)
        assert len(stage.heard("load")) == 2
        assert client.wait(client.enqueue("again").id, 60).status == "succeeded"


def test_a_range_keeps_the_process_that_works(sandbox, client, stage):
    stage.apply("devices = [0, 1]\nprocesses = [1, 2]\nidle_timeout = 0.5")
    stage.load_orders = [None, "hold"]
    jobs = enqueue(client, "hold", "a")
    with sandbox.working(local="gpu"):
        stage.wait_for("load", 2)
        stage.wait_for("batch").go()
        client.wait_many(jobs, 60)
        [kept] = until(
            lambda: (
                len(left := processes(client)) == 1
                and not is_alive(stage.wait_for("load", 2).pid)
                and left
            )
        )
        assert (kept["pid"], kept["state"]) == (stage.wait_for("load").pid, "idle")


def test_a_range_from_zero_that_is_down_tries_on_and_on_other_devices(sandbox, client, stage):
    stage.apply("devices = [0, 1]\nprocesses = [0, 2]\nidle_timeout = 0.1", paid=True)
    stage.load_orders = ["fail"] * 1000
    with sandbox.working(local="gpu"):
        assert story(client.wait(client.enqueue("a").id, 60)) == [("paid", "succeeded")]
        stage.wait_for("load", 4)
        assert set(pins(stage)) == {("cuda", "0"), ("cuda", "1")}


def test_fewer_processes_are_kept_when_the_entry_says_so(sandbox, client, stage):
    stage.apply("processes = 2")
    with sandbox.working(local="gpu"):
        until(lambda: states(client) == ["idle"] * 2)
        stage.apply("processes = 1")
        until(lambda: states(client) == ["idle"])
    assert len(stage.heard("load")) == 2


def test_two_providers_take_different_gpus(sandbox, client, stage):
    entry = f'kind = "local", model = "{MODEL}", options = {{ stage = "{stage.address}" }}'
    sandbox.apply(f"""
        providers.a = {{ {entry}, devices = [0, 1], processes = 1 }}
        providers.b = {{ {entry}, devices = [0, 1], processes = 1 }}
        routes.main = {{ kind = "text", members = [{{ provider = "a" }}, {{ provider = "b" }}] }}
    """)
    with sandbox.working(local=["a", "b"]):
        stage.wait_for("load", 2)
    assert pins(stage) == [("cuda", "0"), ("cuda", "1")]


def test_only_a_change_to_what_is_loaded_replaces_the_process(sandbox, client, stage):
    stage.apply()
    with sandbox.working(local="gpu"):
        running = client.enqueue("hold")
        held = stage.wait_for("batch")
        stage.apply("max_batch = 2")
        ahead = enqueue(client, "a", "b")
        wait_until_queued(client, 2)
        stage.apply("max_batch = 2", tag="!")
        until(lambda: states(client) == ["stopping"])
        assert len(stage.heard("load")) == 1  # The old one still holds the device's memory.
        held.go()
        jobs = client.wait_many([running, *ahead], 60)
        assert [job.outputs[0].text for job in jobs] == ["HOLD", "A!", "B!"]
        assert [len(job.attempts) for job in jobs] == [1, 1, 1]
        stage.apply("enabled = false", tag="!")
        until(lambda: states(client) == [])
    assert len(stage.heard("load")) == 2


def test_a_job_is_told_if_the_model_changed_after_it_was_enqueued(sandbox, client, stage):
    sandbox.apply("""
        providers.gpu = { kind = "local", model = "transformers:old" }
        routes.main = { kind = "text", members = [{ provider = "gpu" }] }
    """)
    old = client.enqueue("a")
    stage.apply()
    new = client.enqueue("a")
    sandbox.drain(local="gpu")
    old, new = client.wait_many([old, new])
    assert (old.warnings, new.warnings) == ([f"the provider's model is now {MODEL}"], [])
    assert new.attempts[0].model == MODEL


def test_a_script_without_a_main_guard_and_a_model_beside_it(sandbox, client, cli):
    (cli.cwd / "mine.py").write_text(
        "from orchestrator import LocalModel\n"
        "class Mine(LocalModel):\n"
        "    def generate(self, batch):\n"
        "        print('noise')\n"
        "        return [request.prompt[::-1] for request in batch]\n"
    )
    (cli.cwd / "run.py").write_text(
        "import sys\nfrom orchestrator import Worker\n"
        "print(Worker(local='gpu').process_one().outputs[0].text, 'mine' in sys.modules)"
    )
    sandbox.apply("""
        providers.gpu = { kind = "local", model = "mine:Mine", devices = "cpu" }
        routes.main = { kind = "text", members = [{ provider = "gpu" }] }
    """)
    assert cli("generate", "fox", "--local", "gpu").stdout.splitlines()[0] == "xof"
    assert "start one with `--local gpu`" in cli("generate", "fox", code=1).stderr
    assert "did you mean 'gpu'" in cli("worker", "--local", "GPU", code=2).stderr
    client.enqueue("cat")
    command, env = [sys.executable, "run.py"], os.environ | sandbox.env
    assert subprocess.check_output(command, cwd=cli.cwd, env=env, text=True) == "tac False\n"


@pytest.mark.parametrize(
    ("entry", "member", "words"),
    [
        ('model = "sd-turbo"', "", "expected diffusers:ID"),
        ('model = "diffusers:"', "", "expected diffusers:ID"),
        ('model = "diffuser:org/name"', "", "expected diffusers:ID"),
        ('model = "diffusers:x"', "", "cannot serve a route of the kind 'text'"),
        ('model = "transformers:x"', ', model = "y"', "leave the member's model out"),
        ('model = "a:B", devices = ["gpu0"]', "", "devices: expected"),
        ('model = "mine.py:B"', "", "without .py"),
        ('model = "a:B", options = { token = "hf_x" }', "", "token would be stored"),
        ('model = "a:B", devices = []', "", "devices"),
        ('model = "a:B", processes = 0', "", "a range such as"),
        ('model = "a:B", processes = [3, 2]', "", "a range such as"),
        ('model = "a:B", processes = true', "", "a range such as"),
        ('model = "a:B", max_batch = 0', "", "max_batch"),
        ('model = "a:B", api_key_env = "HF_TOKEN"', "", "takes no api_key_env"),
        ('model = "a:B", options = { device = "cpu" }', "", "chosen with `devices`"),
    ],
)
def test_a_bad_entry_is_refused_with_its_cause(simulator, entry, member, words):
    with pytest.raises(ConfigError, match=words):
        simulator.routes(f"""
            providers.gpu = {{ kind = "local", {entry} }}
            routes.main = {{ kind = "text", members = [{{ provider = "gpu"{member} }}] }}
        """)
