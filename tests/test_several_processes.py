"""`worker --processes`."""

import json
import os
import signal
from pathlib import Path

from orchestrator.testing import Gate, Reply
from tests.local.stage import is_alive
from tests.support.processes import until
from tests.support.samples import enqueue, routes, statuses, story


def children(parent, count=2):
    """Their pids, which are in their names."""
    parent.wait_for('"started"', count=count)
    names = (json.loads(line)["worker"] for line in parent.lines if '"started"' in line)
    return [int(name.split("-")[-2]) for name in names]


def test_they_share_the_work_and_drain_together(sandbox, client, cli):
    sandbox.provider.always(Reply(gate=(gate := Gate())))
    ids = enqueue(client, 20, route="text")
    parent = cli.start("worker", "--processes", 2, "--concurrency", 3, "--drain")
    sandbox.provider.wait_for_calls(6)
    gate.open()
    assert (parent.exit_code(), statuses(client)) == (0, {"succeeded": 20})
    assert len({job.attempts[0].worker for job in client.wait_many(ids)}) == 2


def test_one_signal_to_every_process_still_finishes_the_calls(sandbox, client, cli):
    sandbox.provider.always(Reply(gate=(gate := Gate())))
    job, parent = client.enqueue("x", route="text"), cli.start("worker", "--processes", 2)
    sandbox.provider.wait_for_calls(1)
    for pid in (*children(parent), parent.popen.pid):
        os.kill(pid, signal.SIGTERM)
    parent.wait_for("finishing the jobs").wait_for('"stopped"')
    gate.open()
    assert (parent.exit_code(), story(client.get(job.id))) == (0, [("simulated", "succeeded")])


def test_a_second_signal_gives_the_calls_up(sandbox, client, cli):
    sandbox.provider.always(Reply(gate=Gate()))
    job, parent = client.enqueue("x", route="text"), cli.start("worker", "--processes", 2)
    sandbox.provider.wait_for_calls(1)
    parent.signal(signal.SIGINT)
    parent.wait_for("finishing the jobs").signal(signal.SIGINT)
    assert (parent.exit_code(), story(client.get(job.id))) == (0, [("simulated", "worker_lost")])


def test_a_killed_one_is_replaced_and_none_outlives_the_parent(cli):
    parent = cli.start("worker", "--processes", 2)
    os.kill(children(parent)[0], signal.SIGKILL)
    pids = children(parent.wait_for("a worker process died"), 3)
    parent.popen.kill()
    until(lambda: not any(map(is_alive, pids)))


def test_an_error_is_told_once_with_its_exit_code(sandbox, client, cli):
    assert (
        cli("worker", "--processes", 2, "--route", "txt", code=2).stderr.count("unknown route") == 1
    )
    assert "processes" in cli("worker", "--processes", 2, "--local", "gpu", code=2).stderr
    sandbox.apply(routes("a", a='api_key_env = "UNSET_KEY"'))
    client.enqueue("x")
    assert "UNSET_KEY" in cli("worker", "--processes", 2, "--drain", code=1).stderr.splitlines()[-1]


def test_a_death_during_the_stop_is_told(sandbox, client, cli):
    sandbox.provider.always(Reply(gate=Gate()))
    job, parent = client.enqueue("x", route="text"), cli.start("worker", "--processes", 2)
    sandbox.provider.wait_for_calls(1)
    parent.signal(signal.SIGTERM)
    parent.wait_for("finishing the jobs")
    os.kill(int(client.get(job.id).attempts[0].worker.split("-")[-2]), signal.SIGKILL)
    assert parent.exit_code() == 1 and "died" in parent.lines[-1]


def test_ctrl_c_while_they_start_leaves_no_traceback(cli):
    parent = cli.start("worker", "--processes", 2)
    listed = Path(f"/proc/{parent.popen.pid}/task/{parent.popen.pid}/children")
    until(lambda: len(listed.read_text().split()) > 2)
    for pid in (*map(int, listed.read_text().split()), parent.popen.pid):
        os.kill(pid, signal.SIGINT)
    assert parent.exit_code() == 0 and "Traceback" not in "".join(parent.lines)
