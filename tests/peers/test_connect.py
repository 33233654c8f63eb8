"""The real `orchestrator connect`."""

import signal
from urllib.parse import urlsplit

import pytest

from orchestrator.domain.errors import ConfigError
from orchestrator.peer.dialling import endpoint
from orchestrator.testing import Gate, Reply
from tests.kinds.test_comfyui import SDXL, WORKFLOWS
from tests.local.stage import enqueue, is_alive
from tests.support.dashboard import Visitor
from tests.support.processes import until
from tests.support.proxy import Proxy
from tests.support.samples import left_half_mask, opened, picture, routes, story

GOOD = ("pool", "succeeded")


@pytest.fixture
def line(pool):
    with Proxy(urlsplit(pool.url).port) as proxy:
        proxy.url = f"ws://127.0.0.1:{proxy.port}"
        yield proxy


def test_it_batches_and_shows_in_status_and_the_dashboard(pool, client, cli, stage):
    jobs = enqueue(client, *"abcdefgh")
    pool.connect("--max-batch", 4, "--name", "<attic>", "--option", "tag=!")
    assert [job.outputs[0].text for job in client.wait_many(jobs, 60)] == [
        f"{c}!" for c in "ABCDEFGH"
    ]
    assert max(map(len, stage.batches)) > 1

    until(lambda: pool.peers().get("<attic>", {}).get("served") == 8)
    assert (pool.peers()["<attic>"]["slots"], pool.peers()["<attic>"]["device"]) == (8, "cpu")
    assert "<attic>" in cli("status").stdout and "a peer is connected" in cli("doctor").stdout
    with Visitor(pool.server[1]) as visitor:
        visitor.log_in(client.create_key(admin=True).secret)
        assert "&lt;attic&gt;" in visitor.page("/workers")


def test_inputs_counts_and_refusals_mean_the_same_as_on_a_local_model(pool, client):
    pool.apply(kind="image")
    pool.connect()
    edit = client.enqueue("echo", inputs=[picture("blue")], mask=left_half_mask())
    several, refused, forbidden = (
        client.enqueue("picture", n=3, size="32x16"),
        *enqueue(client, "reject", "forbid"),
    )

    image, mask = (opened(client.read(output)) for output in client.wait(edit.id, 60).outputs)
    assert (image.getpixel((0, 0)), mask.getbbox()) == ((0, 0, 255), (0, 0, 32, 48))
    assert [(o.width, o.height) for o in client.wait(several.id, 60).outputs] == [(32, 16)] * 3
    assert [job.error.code for job in client.wait_many([refused, forbidden], 60)] == [
        "invalid_request",
        "content_policy",
    ]


def test_a_result_made_while_the_line_is_down_is_delivered_once(pool, client, stage, line):
    peer, job = pool.connect(url=line.url), client.enqueue("hold stream")
    batch, events = stage.wait_for("batch"), client.events(job.id, 60)
    assert next(event.text for event in events if event.text) == "once "
    line.cut()
    batch.go()
    peer.wait_for('"succeeded"')
    line.mend()
    *rest, last = events
    assert "".join(event.text for event in rest) == "upon a time"
    assert (story(last.job), len(stage.batches)) == ([GOOD], 1)


def test_a_cancel_reaches_the_model(pool, client, stage):
    pool.connect()
    job = client.enqueue("plod")
    step = stage.wait_for("step")
    client.cancel(job.id)
    after = client.enqueue("next")
    step.go()
    until(lambda: [each.go() for each in stage.heard("step")] and client.get(after.id).finished)
    assert client.get(after.id).status == "succeeded"


def test_a_stop_delivers_what_it_holds_and_takes_no_more(pool, client, stage):
    peer, job = pool.connect(), client.enqueue("hold")
    batch = stage.wait_for("batch")
    peer.signal(signal.SIGTERM)
    peer.wait_for("taking no jobs")
    batch.go()
    assert peer.exit_code() == 0
    assert (story(client.get(job.id)), is_alive(batch.pid)) == ([GOOD], False)
    pool.server[0].wait_for("a peer left", "goodbye")


def test_a_second_signal_gives_its_jobs_up_at_once(pool, client, stage):
    pool.apply("grace = 600")
    peer, job = pool.connect(), client.enqueue("hold")
    stage.wait_for("batch")
    peer.signal(signal.SIGTERM)
    peer.wait_for("taking no jobs").signal(signal.SIGTERM)
    assert peer.exit_code() == 0
    until(lambda: story(client.get(job.id)) == [("pool", "worker_lost")])


def test_a_crash_of_the_model_costs_only_that_attempt(pool, client):
    pool.apply(route="max_failover = 0")
    pool.connect()
    crashed, fine = client.wait_many(enqueue(client, "segfault", "fine"), 60)
    assert (story(crashed), story(fine)) == ([("pool", "unavailable")], [GOOD])


def test_a_revoked_key_ends_it(pool, client, stage):
    peer = pool.connect().wait_for("taking jobs")
    client.revoke_key(pool.key.id)
    assert peer.exit_code() == 2
    assert "revoked" in peer.lines[-1] and pool.key.secret not in "".join(peer.lines)
    assert not is_alive(stage.wait_for("load").pid)


def test_a_model_that_cannot_load_ends_it(pool, stage):
    stage.load_orders = ["fail"]
    peer = pool.connect()
    assert peer.exit_code() == 2 and "weights.bin" in peer.lines[-1]


def test_it_fronts_comfyui_and_cancels_there(pool, client, sandbox):
    pool.apply(kind="image")
    sandbox.simulator.routes(routes(f"c, {SDXL}", kind="image", c='kind = "comfyui"'))
    server = sandbox.simulator.provider("c")
    options = [f"workflow={WORKFLOWS}/sdxl.json", "slots.prompt=6.text", "slots.seed=3.seed"]
    pool.connect(*(f"--option={each}" for each in options), model=f"comfyui:{server.base_url}")

    assert story(client.wait(client.enqueue("a fox", seed=7).id, 60)) == [GOOD]
    assert (server.calls[0].prompt, server.calls[0].asked.seed) == ("a fox", 7)
    unfit = client.wait(client.enqueue("a fox", size="64x64").id, 60)
    assert unfit.error.code == "invalid_request" and "size" in unfit.error.message
    server.always(Reply(gate=Gate()))
    held = client.enqueue("a fox")
    server.wait_for_calls(2)
    client.cancel(held.id)
    server.wait_until(lambda: server.jobs[-1].cancelled)


@pytest.mark.parametrize(
    ("arguments", "key", "words"),
    [
        (["ws://gpu.invalid", "--model", "m:M"], "k", "--allow-plain"),
        (["gpu.invalid", "--model", "m:M"], "k", "wss://host"),
        (["ws://127.0.0.1:1", "--model", "m:M"], "", "ORCHESTRATOR_WORKER_KEY"),
        (["ws://127.0.0.1:1", "--model", "sd-turbo"], "k", "diffusers:ID"),
        (["ws://127.0.0.1:1", "--model", "m:M", "--option", "x"], "k", "NAME=VALUE"),
        (["ws://127.0.0.1:1", "--model", "comfyui:http://127.0.0.1:1"], "k", "workflow"),
        (
            ["ws://127.0.0.1:1", "--model", "cog:http://127.0.0.1:1", "--max-batch", "2"],
            "k",
            "max_batch",
        ),
    ],
)
def test_bad_input_is_refused_before_anything_is_dialled(bare_cli, arguments, key, words):
    assert words in bare_cli("connect", *arguments, code=2, ORCHESTRATOR_WORKER_KEY=key).stderr


def test_addresses():
    for given in ("wss://h/ai", "https://h/ai/", "wss://h/ai/v1", "WSS://h/ai/v1/peers"):
        assert endpoint(given, allow_plain=False) == "wss://h/ai/v1/peers"
    for host in ("localhost:8000", "127.0.0.2", "[::1]:80"):
        assert endpoint(f"http://{host}", allow_plain=False) == f"ws://{host}/v1/peers"
    assert endpoint("ws://h", allow_plain=True) == "ws://h/v1/peers"
    for refused in ("ws://localhost.h", "wss://key@h", "wss://h?key=k", "wss://h:x"):
        with pytest.raises(ConfigError):
            endpoint(refused, allow_plain=False)


def test_it_outlasts_a_mistake_in_the_routes_file_but_not_one_of_its_own(pool, client):
    peer = pool.connect().wait_for("taking jobs")
    pool.apply("model = 'another'")
    peer.wait_for("connecting again", "only the model another")
    assert pool.connect().exit_code() == 2
    pool.apply()
    assert story(client.wait(client.enqueue("x").id, 60)) == [GOOD]
