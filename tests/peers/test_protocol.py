"""The server, facing peers that do whatever the test says."""

import os
import time
from decimal import Decimal

import pytest
from fastapi import FastAPI
from PIL import Image

from tests.support.processes import until
from tests.support.samples import (
    encode,
    enqueue,
    left_half_mask,
    opened,
    picture,
    statuses,
    stored_files,
    story,
)
from tests.support.served import Served

GOOD, LOST = ("pool", "succeeded"), ("pool", "worker_lost")


def test_a_job_goes_out_with_its_inputs_and_comes_back(pool, client, sandbox):
    pool.apply(kind="image", route="template = '{prompt}!'", member="extra_body = { steps = 4 }")
    peer, big = pool.by_hand(name="attic"), encode(Image.effect_noise((640, 480), 99))
    job = client.enqueue("a fox", inputs=[big, picture()], mask=left_half_mask((640, 480)), n=2)

    sent = peer.expect("job")
    assert (sent["kind"], sent["prompt"], sent["params"]) == (
        "image",
        "a fox!",
        {"n": 2, "steps": 4},
    )
    assert sent["blobs"][:2] == [big, picture()] and opened(sent["blobs"][2]).size == (640, 480)
    assert job.id not in str(sent) and "owner" not in sent
    peer.answer(sent, picture("red"), picture("blue"), warnings=["it is dim"])

    assert peer.expect("release")["id"] == sent["id"]
    job = client.get(job.id)
    assert list(map(client.read, job.outputs)) == [picture("red"), picture("blue")]
    assert job.warnings == ["the model warns: it is dim"]
    assert job.attempts[0].worker == f"attic (key {pool.key.id})"
    assert len(stored_files(sandbox)) == 3 + 4


def test_progress_and_text_reach_those_who_follow(pool, client):
    peer, job = pool.by_hand(), client.enqueue("x")
    sent, events = peer.expect("job"), client.events(job.id, 60)
    peer.send("progress", id=sent["id"], progress=0.5)
    assert next(event for event in events if event.type == "progress").progress == 0.5
    peer.send("text", id=sent["id"], text="Once\0 ")
    assert next(events).text == "Once "
    peer.answer(sent, "Once\0 upon 🦊".encode(), input_tokens=3, output_tokens=4)
    *rest, last = events
    assert "".join(event.text for event in rest) == "upon 🦊"
    assert last.job.attempts[0].output_tokens == 4


def test_a_peer_never_gets_more_than_it_declared_or_may_have(pool, client):
    pool.apply("max_slots = 3")
    small, greedy = pool.by_hand(slots=2, name="small"), pool.by_hand(slots=1000, name="greedy")
    enqueue(client, 9)
    held = [small.expect("job") for _ in range(2)], [greedy.expect("job") for _ in range(3)]
    until(lambda: [peer["running"] for peer in pool.peers().values()] == [3, 2])
    assert statuses(client) == {"running": 5, "queued": 4}

    small.send("slots", slots=0)
    small.answer(held[0][0], b"done")
    small.expect("release")
    greedy.answer(held[1][0], b"done")
    greedy.next_job()
    assert statuses(client) == {"succeeded": 2, "running": 4, "queued": 3}


def test_a_peer_answers_only_for_jobs_that_it_holds(pool, client):
    holder, job = pool.by_hand(), client.enqueue("x")
    sent = holder.expect("job")
    other_key = client.create_key(worker="pool").secret
    claims = {"holding": [sent["id"]], "slots": 0}
    for other in (
        pool.by_hand(**claims),
        pool.by_hand(key=other_key, session=holder.hello["session"], **claims),
    ):
        assert other.expect("release")["id"] == sent["id"]
        other.send("failed", id=sent["id"], code="content_policy", message="no")
        other.answer(sent, b"not mine")
        other.send("hello", **other.hello, name="x", model="m")
        other.expect("close")  # So all of that has been read.
    holder.answer(sent, b"mine")
    assert client.wait(job.id, 60).outputs[0].text == "mine"


def test_a_key_serves_only_its_own_provider(pool, client):
    stranger = pool.by_hand(key=client.create_key(worker="other").secret, name="stranger")
    assert stranger.expect("welcome")["provider"] == "other"
    job = client.enqueue("x")
    pool.until_state("stranger", "idle")
    assert "no peer is connected" in client.waiting_for(job.id)


@pytest.mark.parametrize(
    ("options", "code", "words"),
    [
        ({"key": "orch_wrong"}, 4401, "not known"),
        ({"version": 2}, 4400, "speaks version 1"),
        ({"slots": -1}, 4400, "slots"),
        ({"name": "\x1b[2J"}, 4400, "name"),
        ({"model": "another"}, 4404, "only the model sd"),
    ],
)
def test_an_unsuitable_peer_is_told_why(pool, served, options, code, words):
    pool.apply("model = 'sd'")
    closed = pool.by_hand(served.url.replace("http", "ws"), **{"model": "sd"} | options).expect(
        "close"
    )
    assert closed["code"] == code and words in closed["reason"]


def test_keys_for_the_api_and_for_peers_do_not_mix(pool, served):
    assert (
        pool.by_hand(served.url.replace("http", "ws"), key=served.key()).expect("close")["code"]
        == 4401
    )
    headers = {"authorization": f"Bearer {pool.key.secret}"}
    assert served.http().get("/v1/generations", headers=headers).status_code == 403


MALFORMED = {
    "not JSON": lambda peer, job: peer.send_frame("{"),
    "an unknown type": lambda peer, job: peer.send("shout"),
    "stray bytes": lambda peer, job: peer.send_frame(b"bytes"),
    "a huge frame": lambda peer, job: peer.send_frame(" " * 1_000_001),
    "a huge image": lambda peer, job: peer.send("result", id=job["id"], sizes=[50_000_001]),
    "too much text": lambda peer, job: peer.send("result", id=job["id"], sizes=[9_000_000] * 2),
    "a reserved code": lambda peer, job: peer.send(
        "failed", id=job["id"], code="quota", message=""
    ),
    "more than announced": lambda peer, job: (
        peer.send("result", id=job["id"], sizes=[3]),
        peer.send_frame(b"four"),
    ),
    "an endless stream": lambda peer, job: [
        peer.send("text", id=job["id"], text="x" * 900_000) for _ in range(18)
    ],
}


@pytest.mark.parametrize("misdeed", MALFORMED)
def test_a_malformed_message_closes_that_connection_alone(pool, client, served, misdeed):
    url = served.url.replace("http", "ws")
    bad, job = pool.by_hand(url, name="bad"), client.enqueue("x")
    sent, good = bad.expect("job"), pool.by_hand(url, name="good")
    good.expect("welcome")
    MALFORMED[misdeed](bad, sent)
    assert bad.expect("close")["code"] in (4422, 1009, None)
    good.answer(good.expect("job"), b"done")
    assert story(client.wait(job.id, 10)) == [LOST, GOOD]


@pytest.mark.parametrize("fault", ["bad_output", "timeout"])
def test_a_bad_or_stalling_peer_is_benched_and_the_breaker_stays_closed(pool, client, sql, fault):
    pool.apply("timeout = 2" * (fault == "timeout"), kind="image")
    bad, ids = pool.by_hand(name="bad", slots=8), enqueue(client, 8)
    for sent in [bad.expect("job") for _ in ids]:
        if fault == "bad_output":
            bad.answer(sent, picture()[:80])
    pool.server[0].wait_for("benched a peer", "bad", fault)
    bad.send("slots", slots=0)
    good = pool.by_hand(name="good")
    for _ in ids:
        good.answer(good.next_job(), picture())
    assert {tuple(story(job)) for job in client.wait_many(ids, 60)} == {(("pool", fault), GOOD)}
    assert sql("SELECT state, changed_at FROM orchestrator.breakers") == [
        {"state": "closed", "changed_at": None}
    ]
    assert until(lambda: pool.peers()["bad"]["error"]) == fault


def test_a_benched_peer_comes_back_on_trial_and_meanwhile_the_next_tier_serves(pool, client, cli):
    pool.apply(kind="image", paid=True)
    peer = pool.by_hand(slots=5)
    pool.until_state("hand", "idle")
    cli.worker()
    first = client.enqueue("x")
    peer.answer(peer.expect("job"), b"junk")
    assert story(client.wait(first.id, 60)) == [("pool", "bad_output"), ("paid", "succeeded")]
    until(lambda: "all benched" in str(cli.json("status")["members"]))
    until(lambda: cli.json("status")["members"][0]["state"] == "up")

    pool.apply(kind="image")
    enqueue(client, 4)
    on_trial = peer.next_job()
    assert statuses(client) == {"succeeded": 1, "running": 1, "queued": 3}
    peer.answer(on_trial, picture())
    assert len({peer.next_job()["id"] for _ in range(3)}) == 3


@pytest.mark.parametrize("has_company", [True, False])
def test_refusals_are_believed_and_bench_a_peer_only_beside_a_good_one(pool, client, has_company):
    refuser, ids = pool.by_hand(slots=6), enqueue(client, 6)
    held = [refuser.expect("job") for _ in ids]
    if has_company:
        pool.by_hand(name="good").expect("welcome")
    for sent in held:
        refuser.send("failed", id=sent["id"], code="content_policy", message="no")
    assert {job.error.code for job in client.wait_many(ids, 60)} == {"content_policy"}
    pool.until_state("hand", "benched" if has_company else "idle")
    assert ("benched a peer" in str(pool.server[0].lines)) == has_company


def test_a_job_that_waits_behind_a_long_one_does_not_time_out(pool, client):
    pool.apply("timeout = 1")
    peer, ids = pool.by_hand(slots=2), enqueue(client, 2)
    first, second = (peer.expect("job") for _ in ids)
    for step in range(20):  # The work itself, which takes twice the timeout.
        peer.send("progress", id=first["id"], progress=step / 20)
        time.sleep(0.1)
    peer.answer(first, b"one")
    peer.answer(second, b"two")
    assert [story(job) for job in client.wait_many(ids, 60)] == [[GOOD]] * 2


def test_no_job_waits_for_a_peer_whose_model_is_down(pool, client, cli):
    pool.apply(paid=True)
    peer = pool.by_hand(slots=0, holding=None)
    pool.until_state("hand", "loading")
    cli.worker()
    job = client.enqueue("x")
    assert "none of its peers is ready" in client.waiting_for(job.id)
    peer.send("slots", slots=0, problem="no GPU")
    assert story(client.wait(job.id, 60)) == [("paid", "succeeded")]


def test_an_empty_text_costs_only_its_own_attempt(pool, client):
    peer, job = pool.by_hand(), client.enqueue("x")
    peer.answer(peer.expect("job"), b"", warnings=None)
    peer.answer(peer.next_job(), b"done")
    assert story(client.wait(job.id, 60)) == [("pool", "no_output"), GOOD]


def test_a_server_keeps_deadlines_with_no_peer_and_no_worker(pool, client):
    pool.apply(route="deadline = 0.1")
    job, _ = client.enqueue("x"), pool.server
    assert client.wait(job.id, 60).error.code == "deadline_exceeded"


def test_a_peers_word_never_costs_more_than_was_reserved(pool, client):
    pool.apply(member="max_tokens = 10, cost_per_million_tokens = { input = 0, output = 1 }")
    peer, job = pool.by_hand(), client.enqueue("x")
    peer.answer(peer.expect("job"), b"done", input_tokens=1, output_tokens=10**11)
    assert client.wait(job.id, 60).attempts[0].cost == Decimal("0.00001")


def test_revoking_a_key_disconnects_its_peer_and_frees_its_job(pool, client):
    pool.apply("grace = 600")
    peer, job = pool.by_hand(), client.enqueue("x")
    peer.expect("job")
    other = pool.by_hand(key=client.create_key(worker="pool").secret)
    client.revoke_key(pool.key.id)
    assert peer.expect("close")["code"] == 4401
    other.answer(other.expect("job"), b"done")
    assert story(client.wait(job.id, 60)) == [LOST, GOOD]


def test_a_cancel_reaches_the_peer_and_its_late_result_is_dropped(pool, client, sandbox):
    pool.apply(kind="image")
    peer, job = pool.by_hand(), client.enqueue("x")
    sent = peer.expect("job")
    client.cancel(job.id)
    assert peer.expect("release")["id"] == sent["id"]
    peer.answer(sent, picture())
    after = client.enqueue("y")
    peer.answer(peer.expect("job"), picture())
    assert client.wait(after.id, 60).status == "succeeded"
    assert [key for key in stored_files(sandbox) if job.id in key] == []


def test_a_large_output_holds_up_no_other_peer(pool, client):
    pool.apply(kind="image")
    large = encode(Image.frombytes("RGB", (2600, 2600), os.urandom(2600**2 * 3)), compress_level=0)
    slow, job = pool.by_hand(pings=False), client.enqueue("x")
    slow.send("result", id=slow.expect("job")["id"], sizes=[len(large)])
    quick = pool.by_hand()
    for start in range(0, len(large), 1_000_000):
        between = client.enqueue("y")
        quick.answer(quick.next_job(), picture())
        assert client.wait(between.id, 60).status == "succeeded"
        slow.send_frame(large[start : start + 1_000_000])
    assert client.read(client.wait(job.id, 60).outputs[0]) == large and len(large) > 20_000_000


def test_a_servers_worker_calls_no_other_provider_and_needs_no_lifespan(pool, client, sandbox):
    def mounted(app):
        outer = FastAPI()
        outer.mount("/ai", app)
        return outer

    pool.apply(paid=True)
    with Served(sandbox, mounted, "/ai") as served:
        peer, job = pool.by_hand(served.url.replace("http", "ws")), client.enqueue("x")
        peer.send("failed", id=peer.expect("job")["id"], code="unavailable", message="hiccup")
        peer.answer(peer.next_job(), b"done")
        assert story(client.wait(job.id, 60)) == [("pool", "unavailable"), GOOD]
