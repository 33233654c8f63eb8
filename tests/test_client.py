import asyncio
import inspect
import io
import multiprocessing
import time
from concurrent.futures import ThreadPoolExecutor
from functools import reduce
from uuid import UUID

import pytest

from orchestrator import (
    AsyncClient,
    Client,
    ConfigError,
    InvalidRequest,
    KeyConflict,
    NotFound,
    WaitTimeout,
)
from orchestrator.testing import Reply
from tests.support.samples import enqueue, left_half_mask, picture, routes, run, stored_files


def test_a_new_job_is_returned_as_it_is_stored(client):
    job = client.enqueue(
        "it's a 🦊; DROP TABLE %s :x \\u0000",
        route="image",
        owner="u1",
        key="k",
        priority="high",
        n=2,
        seed=0,
        metadata={"order": [17]},
        inputs=[picture()],
        mask=left_half_mask(),
    )
    assert job == client.get(job.id) == client.get(UUID(job.id))
    assert (job.status, job.params, UUID(job.id).version) == ("queued", {"n": 2, "seed": 0}, 7)
    assert int(job.id.replace("-", "")[:12], 16) / 1000 == pytest.approx(time.time(), abs=60)


def test_the_route_may_be_left_out_only_where_there_is_one(sandbox):
    with pytest.raises(InvalidRequest, match="name a route; choose from: image, text"):
        sandbox.client.enqueue("a fox")
    sandbox.apply(routes("a"))
    assert sandbox.client.enqueue("a fox").route == "main"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"prompt": " \n"}, "the prompt is empty"),
        ({"prompt": None}, "the prompt is empty"),
        ({"prompt": 5}, "prompt must be text"),
        ({"prompt": "x" * 1_000_001}, "longer than 1,000,000"),
        ({"prompt": "a\0b"}, "NUL"),
        ({"prompt": "\ud83d"}, "not valid Unicode"),
        ({"owner": None}, "owner must be"),
        ({"owner": ""}, "owner must be"),
        ({"owner": "x" * 257}, "owner must have 1 to 256"),
        ({"key": ""}, "key must have 1 to 256"),
        ({"priority": "urgent"}, "high, normal or low"),
        ({"size": "big"}, "size must be WIDTHxHEIGHT"),
        ({"n": 5}, "n must be a whole number from 1 to 4"),
        ({"n": True}, "n must be"),
        ({"n": 1.5}, "n must be"),
        ({"seed": "7"}, "seed must be"),
        ({"sead": 7}, "did you mean 'seed'"),
        ({"params": {"quality": "max"}}, "does not allow the parameter 'quality'"),
        ({"system": "be brief"}, "simulated/simulated takes no system"),
        ({"route": "text", "temperature": float("nan")}, "plain JSON"),
        ({"route": "text", "temperature": 3}, "from 0 to 2"),
        ({"metadata": {"a": object()}}, "plain JSON"),
        ({"metadata": {"a": "x" * 70_000}}, "larger than 65536 bytes"),
        ({"metadata": {"a": 10**400}}, "too large"),
        ({"metadata": reduce(lambda inner, _: {"a": inner}, range(40), 1)}, "nested deeper"),
        ({"metadata": "text"}, "must be a dict"),
        ({"inputs": [b"text"]}, "input 1 is not a PNG"),
        ({"inputs": ["missing.png"]}, "missing.png.*cannot be read"),
        ({"inputs": picture()}, "must be a list"),
        ({"inputs": [picture()] * 17}, "at most 16"),
        ({"mask": left_half_mask()}, "needs an input"),
        ({"route": "text", "inputs": [picture()], "mask": left_half_mask()}, "takes no mask"),
    ],
)
def test_a_bad_request_is_refused_with_its_cause(sandbox, options, message):
    with pytest.raises(InvalidRequest, match=message):
        sandbox.client.enqueue(**{"prompt": "a fox", "route": "image", **options})
    assert sandbox.client.list() == stored_files(sandbox) == []


def test_inputs_may_be_bytes_paths_or_files(sandbox, tmp_path):
    (tmp_path / "a.png").write_bytes(picture("blue"))
    sources = [picture(), tmp_path / "a.png", str(tmp_path / "a.png"), io.BytesIO(picture("lime"))]
    sources[-1].seek(0, io.SEEK_END)
    run(sandbox, route="image", inputs=sources)
    sent = [data for _, _, data in sandbox.provider.calls[0].files]
    assert sent == [picture(colour) for colour in ("red", "blue", "blue", "lime")]


def test_a_key_returns_the_original_for_the_same_request_only(sandbox):
    request = {"prompt": "a fox", "route": "image", "key": "k", "inputs": [picture()]}
    original = run(sandbox, **request)
    files = stored_files(sandbox)
    assert sandbox.client.enqueue(**request, n=1, metadata={"try": 2}) == original
    for change in ({"prompt": "b"}, {"route": "text"}, {"n": 2}, {"inputs": [picture("blue")]}):
        with pytest.raises(KeyConflict):
            sandbox.client.enqueue(**request | change)
    sandbox.apply(routes("a"))
    assert sandbox.client.enqueue(**request) == original
    assert stored_files(sandbox) == files
    assert sandbox.client.enqueue("a fox", key="k", owner="another").id != original.id


def test_racing_enqueues_with_the_same_keys_make_each_job_once(sandbox):
    def batch(order):
        requests = [
            {"prompt": "a fox", "route": "image", "key": f"k{n}", "inputs": [picture()]}
            for n in range(20)
        ]
        return [job.id for job in sandbox.client.enqueue_many(requests[::order])][::order]

    with ThreadPoolExecutor(6) as threads:
        first, *others = threads.map(batch, [1, -1] * 3)
    assert others == [first] * 5
    assert len(sandbox.client.list()) == len(stored_files(sandbox)) == 20


def test_a_batch_is_all_or_nothing_and_names_every_fault(client):
    good = {"prompt": "a fox", "route": "text", "key": "k"}
    with pytest.raises(InvalidRequest, match="request 1: ") as refusal:
        client.enqueue_many([good, good | {"n": 0, "key": None}, good, good | {"owner": None}])
    assert list(refusal.value.problems) == [1, 3]
    with pytest.raises(KeyConflict, match="request 2: "):
        client.enqueue_many([good | {"key": None}, good, good | {"prompt": "a hare"}])
    assert client.list() == client.enqueue_many([]) == []
    first, second = client.enqueue_many([good, good])
    assert first.id == second.id


def test_an_owner_sees_only_its_own_jobs(client):
    job = client.enqueue("a fox", route="text", owner="u1")
    for method in (client.get, client.cancel, client.retry, client.wait, client.waiting_for):
        with pytest.raises(NotFound):
            method(job.id, owner="u2")
        for nobody in (None, ""):
            with pytest.raises(InvalidRequest):
                method(job.id, owner=nobody)
    with pytest.raises(InvalidRequest):
        client.list(owner=None)
    assert client.list(owner="u2") == client.list(owner="u2", status="queued") == []
    assert client.list(owner="u1") == [job]


@pytest.mark.parametrize("job_id", ["nonsense", str(UUID(int=1)), None])
def test_an_unknown_id_is_not_found(client, job_id):
    for method in (client.get, client.wait, client.cancel):
        with pytest.raises(NotFound):
            method(job_id)


def test_list_filters_and_pages(client, by_hand):
    ids = enqueue(client, 6, route="text")
    by_hand.play(None, "content_policy")
    by_hand.claim()
    client.cancel(ids[3])
    statuses = ("succeeded", "failed", "running", "cancelled", "queued")
    found = [[job.id for job in client.list(status=status)] for status in statuses]
    assert found == [[ids[0]], [ids[1]], [ids[2]], [ids[3]], [ids[5], ids[4]]]
    assert [job.id for job in client.list(limit=2, before=ids[4])] == [ids[3], ids[2]]


def test_retry_makes_one_new_job_with_its_own_inputs(sandbox):
    client = sandbox.client
    sandbox.provider.script(Reply.error(400))
    failed = run(
        sandbox, route="image", inputs=[picture()], mask=left_half_mask(), metadata={"a": 1}
    )
    again = client.retry(failed.id)
    assert again.id == client.retry(failed.id).id != failed.id
    assert again.metadata == {"a": 1}
    sandbox.drain()
    first, second = sandbox.provider.calls
    assert first.files == second.files
    with pytest.raises(InvalidRequest, match="it is succeeded"):
        client.retry(again.id)
    assert client.cancel(again.id).status == "succeeded"


def test_a_wait_that_times_out_leaves_the_job_alone(client):
    job = client.enqueue("a fox", route="text")
    for timeout in (0, 0.05):
        with pytest.raises(WaitTimeout):
            client.wait(job.id, timeout)
    assert "no worker is running" in client.waiting_for(job.id)


def test_waits_are_woken_by_notification_over_few_connections(sandbox, cli, sql, monkeypatch):
    monkeypatch.setattr("orchestrator.client.wait.POLL_EVERY", 3600)
    sandbox.provider.always(Reply(delay=0.5))

    async def many_waits():
        async with AsyncClient(sandbox.database_url, sandbox.storage_url) as client:
            jobs = await client.enqueue_many([{"prompt": "a fox", "route": "text"}] * 200)
            waits = asyncio.gather(*(client.wait(job.id) for job in jobs))
            await asyncio.to_thread(cli, "worker", "--drain")
            done = await asyncio.wait_for(waits, 30)
            assert await client.read(done[0].outputs[0]) == b"A simulated answer to: a fox"
            return done, sql("SELECT pid FROM pg_stat_activity WHERE datname = current_database()")

    done, connections = asyncio.run(many_waits())
    assert {job.status for job in done} == {"succeeded"}
    assert len(connections) < 20


def test_both_clients_have_the_same_methods():
    def methods(client_type):
        public = (name for name in vars(client_type) if not name.startswith("_"))
        return {name: inspect.signature(getattr(client_type, name)).parameters for name in public}

    assert methods(Client) == methods(AsyncClient)


def test_a_client_survives_a_fork(client):
    job = client.cancel(client.enqueue("parent", route="text").id)
    client.wait(job.id)

    def child():
        client.wait(client.cancel(client.enqueue("child", route="text").id).id, 10)
        client.close()

    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    process.join()
    assert (process.exitcode, [job.prompt for job in client.list()]) == (0, ["child", "parent"])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((), "run `orchestrator init`"),
        (("",), "ORCHESTRATOR_DATABASE_URL is empty"),
        (("postgres://127.0.0.1:1/db",), "ORCHESTRATOR_STORAGE_URL must be set"),
        (("mysql://127.0.0.1:1/db", "objects"), "must start with postgresql://"),
        (("postgres://u:hunter%2@127.0.0.1:1/db", "objects"), "cannot be parsed"),
        (("postgres://u:a@hunter@127.0.0.1:1/db", "objects"), "cannot be parsed"),
    ],
)
def test_bad_settings_are_refused(tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ConfigError, match=message) as refusal:
        Client(*arguments)
    assert "hunter" not in str(refusal.value)
    assert list(tmp_path.iterdir()) == []


def test_a_process_with_another_store_is_refused(sandbox, cli, tmp_path):
    sandbox.client.enqueue("a fox", route="text")
    url = sandbox.database_url.replace("postgresql://", "postgresql+psycopg://")
    with Client(url, str(tmp_path / "other")) as other, pytest.raises(ConfigError, match="other"):
        other.enqueue("a fox", route="text")
    for command in ("worker", "migrate"):
        refused = cli(command, code=2, ORCHESTRATOR_STORAGE_URL=str(tmp_path / "other"))
        assert "keeps its objects in" in refused.stderr


def test_a_mistyped_store_can_be_corrected_before_the_first_job(cli, tmp_path):
    cli.env["ORCHESTRATOR_STORAGE_URL"] = str(tmp_path / "corrected")
    assert "`orchestrator migrate` records a new one" in cli("list", code=2).stderr
    cli("migrate")
    cli("list")


def test_a_job_is_not_taken_for_an_output(client):
    with pytest.raises(TypeError, match="one of a job's outputs"):
        client.url(client.enqueue("a fox", route="image", key="k"))
