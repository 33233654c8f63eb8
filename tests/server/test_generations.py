"""The REST API, over real HTTP."""

import base64
import json
import socket
from contextlib import ExitStack
from time import time
from urllib.parse import urlsplit

import httpx
import pytest
from fastapi import FastAPI

from orchestrator.testing import Gate, Reply
from tests.support.samples import (
    enqueue,
    left_half_mask,
    opened,
    owner_entry,
    picture,
    routes,
    stored_files,
)
from tests.support.served import Served

JOBS = "/v1/generations"
FOX = {"prompt": "a fox", "route": "image"}
WAIT = {"prefer": "wait=60"}


def refusal(response):
    """Its status and code, once it is seen to have the one shape."""
    [error] = response.json().values()
    assert error.keys() == {"code", "message", "type", "param"}
    return response.status_code, error["code"]


def test_a_job_is_made_awaited_and_downloaded(served, sandbox, client):
    http = served.http("ann")
    with sandbox.working():
        made = http.post(JOBS, json=FOX | {"size": "512x256", "n": 2}, headers=WAIT)
    job, place = made.json(), made.headers["location"]

    assert (made.status_code, job["status"], job["owner"]) == (201, "succeeded", "ann")
    assert http.get(place).json() == job
    assert served.http().get(place).json() == client.get(job["id"]).model_dump(mode="json")
    image = http.get(f"{place}/outputs/1")
    assert image.content == client.read(client.get(job["id"]).outputs[1])
    assert image.headers["content-type"] == "image/png"
    assert opened(http.get(f"{place}/outputs/0/thumbnail").content).size == (256, 128)
    assert refusal(http.get(f"{place}/outputs/2")) == (404, "not_found")


def test_a_text_is_never_served_as_a_page(served, sandbox):
    sandbox.provider.always(Reply(text="<script>é</script>"))
    with sandbox.working():
        made = served.http().post(JOBS, json={"prompt": "x", "route": "text"}, headers=WAIT)
    text = served.http().get(f"{made.headers['location']}/outputs/0")
    assert text.text == "<script>é</script>"
    assert text.headers["content-type"] == "text/plain; charset=utf-8"
    assert text.headers["x-content-type-options"] == "nosniff"


@pytest.mark.parametrize("prefer", ["wait=0", "respond-async, WAIT = 1; x", "", "await=60"])
def test_a_wait_that_ends_first_gives_the_job_as_it_stands(served, prefer):
    made = served.http().post(JOBS, json=FOX, headers={"prefer": prefer})
    assert (made.status_code, made.json()["status"]) == (201, "queued")


def test_images_arrive_the_same_in_a_form_and_in_json(served, sandbox, client):
    red, blue, mask = picture("red"), picture("blue"), left_half_mask()
    form = {"prompt": "café 🦊", "route": "image", "n": "2", "metadata": '{"cart": 9}'}
    files = [("inputs", ("../a.png", red)), ("inputs[]", ("b", blue)), ("mask", ("m", mask))]
    encoded = [
        base64.b64encode(red).decode(),
        f"data:image/png;base64,{base64.b64encode(blue).decode()}",
    ]
    body = form | {"n": 2, "metadata": {"cart": 9}, "inputs": encoded}
    body["mask"] = base64.encodebytes(mask).decode()
    http, key = served.http(), {"idempotency-key": "k"}

    first = http.post(JOBS, data=form, files=files, headers=key).json()
    assert http.post(JOBS, json=body, headers=key).json()["id"] == first["id"]
    sandbox.drain()
    [call] = sandbox.provider.calls
    assert (call.prompt, call.asked.inputs, call.asked.n) == ("café 🦊", [red, blue], 2)
    assert client.get(first["id"]).metadata == {"cart": 9}


def test_an_input_is_never_a_path_or_a_link(served, client, tmp_path):
    (tmp_path / "private.png").write_bytes(picture())
    for value in (str(tmp_path / "private.png"), f"{served.url}/a.png", "/AAA"):
        assert refusal(served.http().post(JOBS, json=FOX | {"mask": value}))[0] == 400
        as_field = {"inputs": (None, value)}
        assert refusal(served.http().post(JOBS, data=FOX, files=as_field))[0] == 400
    assert client.list() == []


def test_a_key_is_for_one_request_of_one_owner(served):
    ann, key = served.http("ann"), {"idempotency-key": "order-1"}
    first = ann.post(JOBS, json=FOX, headers=key).json()["id"]
    assert ann.post(JOBS, json=FOX | {"key": "order-1"}).json()["id"] == first
    assert served.http("bob").post(JOBS, json=FOX, headers=key).json()["id"] != first
    assert refusal(ann.post(JOBS, json=FOX | {"n": 2}, headers=key)) == (409, "key_conflict")
    assert refusal(ann.post(JOBS, json=FOX | {"key": "other"}, headers=key))[0] == 400


@pytest.mark.parametrize(
    ("body", "words"),
    [
        (b"{", "Invalid JSON"),
        (b"[]", "object"),
        (b'{"prompt": "\xff"}', "Invalid JSON"),
        (b"[" * 100_000, "Invalid JSON"),
        ({"route": "image"}, "prompt: Field required"),
        (FOX | {"sead": 1}, "did you mean 'seed'"),
        (FOX | {"n": True}, "n: Input should be a valid integer"),
        (FOX | {"n": 99}, "max_n"),
        (FOX | {"route": "imge"}, "unknown route"),
        (FOX | {"prompt": "a\0b"}, "NUL"),
        (FOX | {"start_at": "2030-01-01T09:00:00"}, "timezone"),
        (FOX | {"inputs": ["AAAA"]}, "input 1 is not a PNG"),
        (FOX | {"params": {"quality": "high"}}, "allow_params"),
    ],
    ids=lambda value: str(value)[-30:],
)
def test_bad_input_is_named(served, client, body, words):
    content = body if isinstance(body, bytes) else json.dumps(body)
    answer = served.http().post(JOBS, content=content)
    assert refusal(answer) == (400, "invalid_request")
    assert words in answer.json()["error"]["message"]
    assert client.list() == []


def test_every_error_has_the_one_shape(served, sandbox):
    http = served.http()
    assert refusal(http.get("/v1/nothing")) == (404, "not_found")
    assert refusal(http.put(JOBS)) == (405, "method_not_allowed")
    assert refusal(http.get(f"{JOBS}/not-an-id")) == (404, "not_found")
    for query in ("limit=0", "status=done", "cursor=x", "owner=", "route=image", "limit=1&limit=2"):
        assert refusal(http.get(f"{JOBS}?{query}")) == (400, "invalid_request")
    broken = {"content-type": "multipart/form-data; boundary=x"}
    assert refusal(http.post(JOBS, content=b"junk", headers=broken)) == (400, "invalid_request")


def test_limits_are_429(served, sandbox):
    limits = owner_entry("full", max_queued=0) + owner_entry("poor", daily_budget=0)
    sandbox.apply(routes("a, cost = 1", extra=limits))
    full = served.http("full").post(JOBS, json={"prompt": "x"})
    assert refusal(full) == (429, "queue_full")
    assert int(full.headers["retry-after"]) > 0
    poor = served.http("poor").post(JOBS, json={"prompt": "x"})
    assert refusal(poor) == (429, "over_budget") and "$" not in poor.text


@pytest.mark.parametrize(
    ("head", "has_key", "status"),
    [
        ("Content-Length: 32000001", True, 413),
        ("Content-Type: multipart/form-data; boundary=x\r\nContent-Length: 100000001", True, 413),
        ("Content-Length: 1000", False, 401),
    ],
)
def test_a_refusal_does_not_wait_for_the_body(served, head, has_key, status):
    key = served.key() if has_key else "wrong"
    with socket.create_connection(("127.0.0.1", urlsplit(served.url).port), timeout=30) as wire:
        request = (
            f"POST {JOBS} HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {key}\r\n{head}\r\n\r\n"
        )
        wire.sendall(request.encode())
        assert wire.recv(1000).startswith(b"HTTP/1.1 %d" % status)


def test_a_body_of_no_stated_length_is_capped(served):
    chunks = (b" " * 1_000_000 for _ in range(40))
    assert refusal(served.http().post(JOBS, content=chunks)) == (413, "too_large")


def test_many_small_values_are_refused_but_not_a_text_that_looks_like_them(served):
    http, many = served.http(), [[]] * 100_001
    assert refusal(http.post(JOBS, json=FOX | {"metadata": {"a": many}})) == (413, "too_large")
    as_file = {"params": ("p", json.dumps({"a": many}))}
    assert refusal(http.post(JOBS, data=FOX, files=as_file)) == (413, "too_large")
    assert http.post(JOBS, json=FOX | {"prompt": '[{"\\", ' * 100_001}).status_code == 201


def test_a_page_of_large_jobs_ends_early(served, client):
    client.enqueue_many([FOX | {"prompt": "x" * 1_000_000}] * 6)
    first = served.http().get(JOBS).json()
    rest = served.http().get(JOBS, params={"cursor": first["next_cursor"]}).json()
    assert (len(first["data"]), len(rest["data"]), rest["next_cursor"]) == (4, 2, None)


def test_a_store_that_hangs_holds_up_only_downloads(s3_sandbox, bare_cli, store_proxy):
    client = s3_sandbox.client
    job = s3_sandbox.worker().process_one(client.enqueue("a fox", route="image").id)
    key, (_, url) = client.create_key(admin=True).secret, bare_cli.serve()
    store_proxy.hold(b"GET ")
    request = (
        f"GET {JOBS}/{job.id}/outputs/0 HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {key}\r\n\r\n"
    )
    with ExitStack() as stack:
        for _ in range(40):
            wire = stack.enter_context(socket.create_connection(("127.0.0.1", urlsplit(url).port)))
            wire.sendall(request.encode())
        assert store_proxy.holding.wait(60)
        headers = {"authorization": f"Bearer {key}"}
        for _ in range(20):
            assert httpx.post(url + JOBS, json=FOX, headers=headers, timeout=20).status_code == 201


def test_pages_cover_each_job_once(served, client):
    ids = enqueue(client, 7, route="text", owner="ann")
    client.enqueue("not hers", route="text", owner="bob")
    client.cancel(ids[2])
    http, pages, query = served.http("ann"), [], {"limit": 3}
    while not pages or query["cursor"]:
        page = http.get(JOBS, params=query).json()
        pages.append([job["id"] for job in page["data"]])
        query["cursor"] = page["next_cursor"]
    assert pages == [ids[6:3:-1], ids[3:0:-1], ids[:1]]
    assert [job["id"] for job in http.get(f"{JOBS}?status=cancelled").json()["data"]] == [ids[2]]
    assert len(served.http().get(JOBS).json()["data"]) == 8
    assert len(served.http().get(f"{JOBS}?owner=bob").json()["data"]) == 1


def test_cancel_retry_and_delete(served, sandbox):
    http = served.http("ann")
    sandbox.provider.script(Reply(gate=Gate()))
    with sandbox.working():
        place = http.post(JOBS, json=FOX).headers["location"]
        sandbox.provider.wait_for_calls(1)
        assert refusal(http.post(f"{place}/retry"))[0] == 400
        assert http.post(f"{place}/cancel").json()["status"] == "cancelled"
        again = http.post(f"{place}/retry", headers=WAIT)
    assert again.json()["status"] == "succeeded"
    assert http.post(f"{place}/retry").json()["id"] == again.json()["id"]
    assert http.delete(again.headers["location"]).json() == {"jobs": 1, "objects": 2}
    assert http.get(again.headers["location"]).status_code == 404
    assert stored_files(sandbox) == []


def test_an_owner_reaches_nothing_of_anothers(served, sandbox, client):
    job = sandbox.worker().process_one(client.enqueue("a fox", route="image", owner="ann").id)
    bob, place = served.http("bob"), f"{JOBS}/{job.id}"
    reads = ("", "/events", "/outputs/0", "/outputs/0/thumbnail", "/outputs/0/link")
    answers = [bob.get(place + path) for path in reads]
    answers += [bob.post(f"{place}/cancel"), bob.post(f"{place}/retry"), bob.delete(place)]
    assert set(map(refusal, answers)) == {(404, "not_found")}
    assert refusal(bob.get(f"{JOBS}?owner=ann")) == (403, "forbidden")
    assert refusal(bob.post(JOBS, json=FOX | {"owner": "ann"})) == (403, "forbidden")
    assert refusal(bob.post(JOBS, json=FOX | {"priority": "high"})) == (403, "forbidden")
    assert client.list() == [job]
    made = served.http().post(JOBS, json=FOX | {"owner": "ann", "priority": "high"}).json()
    assert (made["owner"], made["priority"]) == ("ann", "high")


def test_an_owner_gets_codes_but_no_providers_words_or_prices(served, sandbox, client):
    sandbox.apply(routes("a, cost = 0.0417", route="max_failover = 0"))
    secret = Reply.error(400, message="internal-detail")
    sandbox.simulator.provider("a").script(secret, Reply(), secret)
    for n in (1, 2):
        client.enqueue("x", owner="ann", n=n)
        sandbox.drain()
    ann = served.http("ann")
    partly, failed = ann.get(JOBS).json()["data"]

    assert failed["error"]["code"] == failed["attempts"][0]["error"]["code"] == "invalid_request"
    assert "one of 2 calls failed" in partly["warnings"]
    seen = ann.get(JOBS).text + "".join(
        ann.get(f"{JOBS}/{job['id']}{path}").text
        for job in (partly, failed)
        for path in ("", "/events")
    )
    for private in ("internal-detail", "0.0417", socket.gethostname()):
        assert private in served.http().get(JOBS).text
        assert private not in seen


def test_a_directorys_link_needs_no_key_until_it_ends(served, sandbox, client, monkeypatch):
    job = sandbox.worker().process_one(client.enqueue("a fox", route="image", n=2).id)
    http = served.http()
    link = http.get(f"{JOBS}/{job.id}/outputs/1/link?thumbnail=true&expires=60").json()["url"]

    assert httpx.get(link).content == client.read(job.outputs[1], thumbnail=True)
    for old, new in ((".1.th", ".0.th"), ("thumbnail", "original"), ("thumbnail.", "thumbnail.9")):
        assert refusal(httpx.get(link.replace(old, new))) == (403, "forbidden")
    with monkeypatch.context() as later:
        later.setattr("orchestrator.domain.clock.timestamp", lambda: time() + 61)
        assert "expired" in httpx.get(link).text
    client.revoke_key(client.list_keys()[0].id)
    assert refusal(httpx.get(link)) == (403, "forbidden")


def test_a_buckets_link_goes_to_the_bucket(s3_sandbox):
    client = s3_sandbox.client
    job = s3_sandbox.worker().process_one(client.enqueue("a fox", route="image").id)
    with Served(s3_sandbox) as served:
        link = served.http().get(f"{JOBS}/{job.id}/outputs/0/link").json()["url"]
    assert httpx.get(link).content == client.read(job.outputs[0])


def test_it_can_be_mounted(sandbox, client):
    def mounted(app):
        outer = FastAPI()
        outer.mount("/ai", app)
        return outer

    with Served(sandbox, mounted, "/ai") as served, sandbox.working():
        made = served.http().post(JOBS, json=FOX, headers=WAIT)
        place = f"{JOBS}/{made.json()['id']}"
        assert made.headers["location"] == f"/ai{place}"
        link = served.http().get(f"{place}/outputs/0/link").json()["url"]
        assert opened(httpx.get(link).content).format == "PNG"
