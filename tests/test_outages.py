"""Workers and clients through outages of PostgreSQL and of S3."""

from concurrent.futures import ThreadPoolExecutor
from signal import SIGCONT, SIGSTOP, SIGTERM

import httpx
import pytest

from orchestrator.db import leases
from orchestrator.testing import Databases, Gate, Reply, Sandbox
from tests.support.samples import enqueue, opened, picture, stored_files, story


def test_an_edit_lands_in_s3_behind_a_signed_link(s3_sandbox, bucket):
    client = s3_sandbox.client
    job = client.enqueue("a fox", route="image", owner="../u1", inputs=[picture()], size="600x300")
    s3_sandbox.drain()
    [output] = client.get(job.id).outputs
    assert s3_sandbox.provider.calls[0].files == [("image", "image/png", picture())]
    assert httpx.get(client.url(output)).content == client.read(output)
    thumbnail = httpx.get(client.url(output, thumbnail=True))
    assert (thumbnail.headers["content-type"], opened(thumbnail.content).size) == (
        "image/webp",
        (256, 128),
    )
    folder = "/".join(output.key.split("/")[1:3])
    assert folder.endswith(job.id)
    assert [stored.key for stored in bucket.objects.all()] == [
        f"app/{key}" for key in (f"inputs/{folder}/1.png", output.key, output.thumbnail_key)
    ]


def test_a_worker_claims_nothing_until_it_can_write(s3_sandbox, bare_cli, store_proxy):
    store_proxy.cut()
    job = s3_sandbox.client.enqueue("a fox", route="image")
    bare_cli.start("worker").wait_for("retrying", "the store")
    assert "the store" in bare_cli("worker", "--drain", code=1).stderr
    assert s3_sandbox.provider.calls == []
    store_proxy.mend()
    assert s3_sandbox.client.wait(job.id, 30).status == "succeeded"


def test_a_store_outage_stops_claims_and_buys_nothing_twice(s3_sandbox, bare_cli, store_proxy):
    client, provider = s3_sandbox.client, s3_sandbox.provider
    worker = bare_cli.worker("--lease", 1)
    store_proxy.cut()
    paid = client.enqueue("a fox", route="image")
    worker.wait_for("retrying", paid.id)
    later = client.enqueue("a fox", route="image")
    worker.wait_for("retrying", "claiming")
    assert len(provider.calls) == 1
    store_proxy.mend()
    for job in client.as_completed([paid.id, later.id], 30):
        assert story(job) == [("simulated", "succeeded")]


def test_results_outlast_a_crash_of_postgres(tmp_path, bare_cli):
    with (
        Databases(tmp_path) as databases,
        Sandbox(databases.cluster.url("migrated"), str(tmp_path / "objects")) as sandbox,
        ThreadPoolExecutor(1) as thread,
    ):
        early, late = Gate(), Gate()
        sandbox.provider.script(*[Reply(gate=early), Reply(gate=late)] * 10)
        bare_cli.env |= sandbox.env
        workers = [bare_cli.worker("--lease", 2, "--concurrency", 10) for _ in range(2)]
        ids = enqueue(sandbox.client, 20, route="image")
        sandbox.provider.wait_for_calls(20)
        [cancelled] = enqueue(sandbox.client, 1, route="text")
        waiting = sandbox.client.as_completed([sandbox.client.cancel(cancelled).id, *ids], 60)
        next(waiting)  # The wait has begun, and must outlast the crash too.
        rest = thread.submit(list, waiting)

        databases.cluster.stop("immediate")
        early.open()
        for worker in workers:
            worker.wait_for("retrying", "renewing leases")
        databases.cluster.start()
        late.open()

        assert [story(job) for job in rest.result()] == [[("simulated", "succeeded")]] * 20
        assert len(sandbox.provider.calls) == 20


def test_a_finalize_whose_answer_is_lost_keeps_its_objects(sandbox, cli, database_proxy):
    worker = cli.worker()
    database_proxy.lose_answer(b'"outcome"')
    job = sandbox.client.enqueue("a fox", route="image")
    worker.wait_for('"succeeded"').signal(SIGTERM)
    assert worker.exit_code() == 0
    assert database_proxy.lost_an_answer.is_set()
    [output] = sandbox.client.get(job.id).outputs
    assert stored_files(sandbox) == [output.key, output.thumbnail_key]


@pytest.mark.parametrize("how", ["lose_answer", "silence_after"])
def test_a_claim_whose_answer_is_lost_spends_no_attempt(sandbox, cli, database_proxy, how):
    cli.worker()
    getattr(database_proxy, how)(b'"choices"', answer=b'"token"')
    job = sandbox.client.wait(sandbox.client.enqueue("a fox", route="text").id, 30)
    assert database_proxy.lost_an_answer.is_set()
    assert story(job) == [("simulated", "succeeded")]


def test_a_claim_whose_answer_comes_too_late_buys_nothing(sandbox, cli, database_proxy, sql):
    slow = cli.worker("--lease", 4)
    database_proxy.stall_after(b'"choices"', answer=b'"token"')
    job = sandbox.client.enqueue("a fox", route="text")
    assert database_proxy.lost_an_answer.wait(30)
    slow.signal(SIGSTOP)
    sql("UPDATE orchestrator.leases SET expires_at = now(), duration = '0 s'")
    database_proxy.mend()
    sandbox.drain()
    sql(
        "SELECT pg_sleep_until(%s + interval '2.1 s')",
        sandbox.client.get(job.id).attempts[0].started_at,
    )
    slow.signal(SIGCONT)
    sandbox.client.wait(sandbox.client.enqueue("an owl", route="text").id, 30)
    assert [call.prompt for call in sandbox.provider.calls] == ["a fox", "an owl"]


def test_a_renewal_does_not_wait_out_its_lease_for_a_silent_connection(
    sandbox, cli, database_proxy
):
    gate = Gate()
    sandbox.provider.script(Reply(gate=gate))
    worker = cli.worker("--lease", 6, PGCONNECT_TIMEOUT="600")
    job = sandbox.client.enqueue("a fox", route="text")
    sandbox.provider.wait_for_calls(1)
    database_proxy.silence()
    worker.wait_for("renewing leases", "connection timeout expired")
    database_proxy.mend()
    worker.wait_for("recovered", "renewing leases")
    database_proxy.cut()  # Its other connections are still silent.
    database_proxy.mend()
    gate.open()
    assert story(sandbox.client.wait(job.id, 60)) == [("simulated", "succeeded")]


def test_a_workers_probe_deletes_those_that_crashes_have_left(s3_sandbox, bucket):
    bucket.put_object(Key="app/probes/0123", Body=b"probe")
    s3_sandbox.drain()
    assert list(bucket.objects.all()) == []


def test_a_lease_renewed_since_a_restart_strands_no_object(sandbox, by_hand, sql):
    enqueue(sandbox.client, 2, route="image")
    renewed, silent = by_hand.claim(2)
    sql("UPDATE orchestrator.leases SET granted_in = 0")
    by_hand.pool.run(leases.renew([renewed]))
    for lease in (renewed, silent):
        sandbox.client.cancel(lease.id)
    assert sql("SELECT generation_id::text AS id FROM orchestrator.litter") == [{"id": renewed.id}]


def test_a_worker_waits_for_a_database_that_is_not_there_yet(sandbox, cli, database_proxy):
    database_proxy.cut()
    cli.start("worker").wait_for("retrying")
    assert len(cli("worker", "--drain", code=1).stderr.splitlines()) == 1
    database_proxy.mend()
    job = sandbox.client.enqueue("a fox", route="text")
    assert sandbox.client.wait(job.id, 30).status == "succeeded"


def test_an_idle_worker_stops_during_an_outage(cli, database_proxy):
    worker = cli.worker()
    database_proxy.cut()
    worker.wait_for("retrying").signal(SIGTERM)
    assert worker.exit_code() == 0


def test_a_client_replaces_connections_that_were_closed_on_it(client, sql):
    client.enqueue("before", route="text")
    sql("""SELECT pg_terminate_backend(pid, 10000) FROM pg_stat_activity
           WHERE datname = current_database() AND application_name = 'orchestrator'""")
    client.enqueue("after", route="text")
    assert [job.prompt for job in client.list()] == ["after", "before"]


@pytest.mark.parametrize("when", ["at once", "at its first check-in"])
def test_a_worker_that_starts_during_an_outage_gives_others_time_to_renew(
    sandbox, cli, database_proxy, by_hand, sql, when
):
    [job_id] = enqueue(sandbox.client, 1, route="text")
    by_hand.claim()
    sql("SELECT pg_sleep_until(pg_postmaster_start_time() + interval '3 s')")
    sql("UPDATE orchestrator.leases SET expires_at = now(), duration = '3 s'")
    if when == "at once":
        database_proxy.cut()
    else:
        database_proxy.hold(b"INSERT INTO orchestrator.workers")
    worker = cli.start("worker")
    if when != "at once":
        assert database_proxy.holding.wait(60)
        database_proxy.cut()
        database_proxy.release()
    worker.wait_for("retrying")
    [mended] = sql("SELECT now()")
    database_proxy.mend()
    second_attempt = sandbox.client.wait(job_id, 30).attempts[1]
    assert (second_attempt.started_at - mended["now"]).total_seconds() >= 3
