"""Peers whose connections end, and servers that do."""

import os
import signal
import time

import pytest
from PIL import Image

from tests.support.processes import until
from tests.support.samples import (
    encode,
    picture,
    stored_files,
    story,
)

GOOD, LOST = ("pool", "succeeded"), ("pool", "worker_lost")


def test_an_older_connection_cannot_take_the_jobs_of_a_newer(pool, client, cli):
    live, job = pool.by_hand(connection=2), client.enqueue("x")
    sent = live.expect("job")
    for url in (pool.url, cli.serve()[1].replace("http", "ws")):
        late = pool.by_hand(url, session=live.hello["session"], connection=1, holding=[sent["id"]])
        assert late.expect("close")["code"] == 4409
    live.answer(sent, b"done")
    assert story(client.wait(job.id, 60)) == [GOOD]


def test_a_lease_outlasts_a_peers_noticing_and_its_grace(pool, client, sql):
    pool.apply("grace = 60")
    peer, _ = pool.by_hand(), client.enqueue("x")
    peer.expect("job")
    assert sql("SELECT 1 FROM orchestrator.leases WHERE expires_at > now() + interval '120 s'")


def test_the_grace_period_does_not_run_while_the_database_is_away(pool, client, database_proxy):
    pool.apply("grace = 2")
    first, job = pool.by_hand(), client.enqueue("x")
    sent = first.expect("job")
    again = {"session": first.hello["session"], "holding": [sent["id"]]}
    database_proxy.cut()
    first.drop()
    time.sleep(3)  # The outage.
    assert pool.by_hand(**again).expect("close")["code"] == 1013
    database_proxy.mend()
    pool.server[0].wait_for("recovered", "watching peers")
    second = pool.by_hand(**again)
    second.expect("welcome")
    second.answer(sent, b"done")
    assert story(client.wait(job.id, 60)) == [GOOD]


def test_a_peer_that_never_reads_is_dropped(pool, client):
    pool.apply("grace = 1", kind="image")
    noise = encode(Image.frombytes("RGB", (3000, 3000), os.urandom(27_000_000)), compress_level=0)
    client.enqueue("x", inputs=[noise])
    deaf = pool.by_hand(reads=False)
    until(lambda: deaf.send("ping") or "stopped reading" in str(pool.server[0].lines))


@pytest.mark.parametrize("move", ["same server", "other server", "killed", "restarted", "frozen"])
def test_a_peer_that_comes_back_delivers_once(pool, client, cli, sandbox, move):
    pool.apply("grace = 60", kind="image")
    first, job = pool.by_hand(), client.enqueue("x")
    sent = first.expect("job")
    first.send("result", id=sent["id"], sizes=[len(picture())])  # And there it is cut off.
    url = pool.url if move == "same server" else cli.serve()[1].replace("http", "ws")
    stop = {"killed": signal.SIGKILL, "restarted": signal.SIGTERM, "frozen": signal.SIGSTOP}
    if move in stop:
        pool.server[0].signal(stop[move])
    if move == "restarted":
        assert pool.server[0].exit_code() == 0

    second = pool.by_hand(url, session=first.hello["session"], holding=[sent["id"]])
    second.expect("welcome")
    if move in ("frozen", "other server"):  # The first connection lives on, and is fenced off.
        pool.server[0].signal(signal.SIGCONT)
        first.send_frame(picture())
        pool.server[0].wait_for("discarded")
    second.answer(sent, picture("blue"))
    second.expect("release")

    job = client.get(job.id)
    assert (story(job), client.read(job.outputs[0])) == ([GOOD], picture("blue"))
    assert len(stored_files(sandbox)) == 2


def test_a_job_that_never_arrived_is_sent_again(pool, client):
    first, job = pool.by_hand(), client.enqueue("x")
    sent = first.expect("job")
    first.drop()
    second = pool.by_hand(session=first.hello["session"])
    assert second.expect("job") == sent
    second.answer(sent, b"done")
    assert story(client.wait(job.id, 60)) == [GOOD]


@pytest.mark.parametrize("how", ["dropped", "silent", "its server stopped"])
def test_after_the_grace_period_the_job_goes_elsewhere(pool, client, cli, how):
    pool.apply("grace = 1")
    late, job = pool.by_hand(pings=how != "silent"), client.enqueue("x")
    sent, url = late.expect("job"), pool.url
    if how == "dropped":
        late.drop()
    elif how == "its server stopped":
        pool.server[0].signal(signal.SIGTERM)
        url = cli.serve()[1].replace("http", "ws")
    other = pool.by_hand(url)
    again = other.expect("job")

    back = pool.by_hand(url, session=late.hello["session"], holding=[sent["id"]])
    back.answer(sent, b"late")
    assert back.expect("release")["id"] == sent["id"]
    other.answer(again, b"in time")
    job = client.wait(job.id, 60)
    assert (story(job), job.outputs[0].text) == ([LOST, GOOD], "in time")
