"""Erasure, retention, and the objects that upkeep may and may not delete."""

import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from uuid import uuid4

import psycopg
import pytest

from orchestrator import ConfigError, Erased, InvalidRequest, NotFound
from orchestrator.client.enqueue import Enqueue
from orchestrator.db import erasure, leases
from orchestrator.db.binaries import find_binaries
from orchestrator.storage import keys
from orchestrator.testing import Reply, Sandbox
from tests.support.by_hand import PERIOD, ByHand
from tests.support.polled import until_saved, use_replicate
from tests.support.processes import until
from tests.support.samples import enqueue, picture, routes, run, statuses, stored_files

SECRET = "a-private-matter"
PNG = b"\x89PNG"


def dump(sandbox):
    command = [find_binaries() / "pg_dump", sandbox.database_url]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def objects(bucket):
    return [each.key for each in bucket.objects.all() if "probe" not in each.key]


def private(**more):
    given = {"owner": "u", "key": f"{SECRET}-{uuid4()}", "metadata": {"note": SECRET}}
    return {"prompt": SECRET, "negative_prompt": SECRET, "inputs": [picture()], **given, **more}


def rolled_back(sandbox, owner="u"):
    with psycopg.connect(sandbox.database_url) as connection:
        sandbox.client.enqueue(
            "x", route="image", owner=owner, inputs=[picture()], connection=connection
        )
        connection.rollback()


@contextmanager
def copy_of(sandbox, databases):
    """As a restored backup is, with the same store."""
    with databases.fresh(migrated=False) as url:
        psql = [find_binaries() / "psql", "--no-psqlrc", "--set=ON_ERROR_STOP=1", url]
        subprocess.run(psql, input=dump(sandbox), text=True, check=True, capture_output=True)
        with Sandbox(url, sandbox.storage_url) as copy:
            yield copy


def take_over(sandbox):
    with psycopg.connect(sandbox.database_url) as connection:
        connection.execute("UPDATE orchestrator.leases SET expires_at = now(), duration = '0 s'")
    hand = ByHand(sandbox.database_url)
    [lease] = hand.pool.run(leases.take_expired(str(uuid4()), PERIOD, [], None, False)).leases
    hand.end(lease, "content_policy")
    hand.pool.close()


def leave_output(sandbox, lease):
    key, _ = keys.output_keys("default", lease.id, lease.token, 1, 1, "image/png")
    sandbox.client._backend.store.put(key, picture(), "image/png")
    return key


@pytest.mark.parametrize("worker_dies", [False, True])
def test_after_an_erase_during_an_upload_nothing_is_left(
    s3_sandbox, bucket, bare_cli, store_proxy, worker_dies
):
    client = s3_sandbox.client
    kept = run(s3_sandbox, route="image", owner="other", inputs=[picture()])
    others = objects(bucket)
    s3_sandbox.provider.script(Reply.error(400, message=f"cannot draw {SECRET}"))
    for request in (private(route="image"), private(route="image")):
        run(s3_sandbox, **request)
    run(s3_sandbox, SECRET, route="text", owner="u")
    client.enqueue_many([private(route="image"), private(route="image", start_at=timedelta(1))])
    s3_sandbox.provider.always(Reply(images=[picture()]))
    store_proxy.hold(PNG)
    worker = bare_cli.worker()
    assert store_proxy.holding.wait(60)
    assert SECRET in dump(s3_sandbox)

    if worker_dies:
        worker.signal(signal.SIGSTOP)
    assert client.erase(owner="u").jobs == 5
    store_proxy.release()
    if worker_dies:
        until(lambda: sum(key.endswith("1-1.png") for key in objects(bucket)) == 2)
        worker.signal(signal.SIGKILL)
        bare_cli.worker()
    else:
        worker.signal(signal.SIGTERM)
        assert worker.exit_code() == 0
    until(lambda: objects(bucket) == others)
    assert SECRET not in dump(s3_sandbox)
    assert (client.list(), client.usage(owner="u")[0].attempts) == ([kept], 3)


def test_erasing_a_job_leaves_its_owners_others(sandbox, client, cli):
    kept = run(sandbox, route="image", owner="u")
    files = stored_files(sandbox)
    job = run(sandbox, **private(route="image", key="k"))
    for wrong in (lambda: client.erase(job.id, owner="v"), lambda: client.erase(None, owner="u")):
        with pytest.raises(NotFound):
            wrong()
    assert cli("erase", "--owner", "u", "--dry-run").stderr == "Would erase 2 jobs.\n"
    assert client.erase(job.id, dry_run=True).jobs == 1
    assert cli.json("erase", job.id) == {"jobs": 1, "objects": 3}
    assert (client.list(), stored_files(sandbox)) == ([kept], files)
    assert SECRET not in dump(sandbox)
    assert "there is no job" in cli("erase", job.id, code=2).stderr
    assert cli("erase", "--owner", "u").stderr == "Erased 1 job and 2 objects.\n"
    assert client.erase(owner="u") == Erased(jobs=0, objects=0)


@pytest.mark.parametrize(
    "arguments",
    [
        *([], ["--owner", ""], [""], ["", "--owner", "default"], ["--owner", "default "]),
        ["--owner", "u", "--owner", "default"],
    ],
)
def test_an_erase_that_names_nothing_erases_nothing(client, cli, arguments):
    client.enqueue("x", route="text")
    cli("erase", *arguments, code=2)
    with pytest.raises(InvalidRequest):
        client.erase(owner=None)
    assert statuses(client) == {"queued": 1}


def test_thousands_of_jobs_are_erased_while_workers_run_them(sandbox, client, sql):
    sandbox.apply(routes("a, cost = 1"))
    enqueue(client, 5000, owner="u")
    with sandbox.working():
        sandbox.simulator.provider("a").wait_for_calls(300)
        assert client.erase(owner="u").jobs == 5000
    for table in ("generations", "calls", "queue", "leases"):
        assert sql(f"SELECT 1 FROM orchestrator.{table}") == []
    assert client.usage()[0].cost >= len(sandbox.simulator.provider("a").calls)


def test_a_prompt_that_a_provider_quotes_reaches_no_other_job_and_is_erased(sandbox, client):
    sandbox.apply(routes("a", "b, tier = 1, lacks = ['seed']", route="deadline = 1"))
    sandbox.simulator.provider("a").always(Reply.error(401, message=f"no key for {SECRET}"))
    run(sandbox, SECRET, owner="u")
    with sandbox.working():
        skipped, stuck = client.wait_many([client.enqueue("x"), client.enqueue("x", seed=1)], 30)
    assert "its breaker is open (unauthorized)" in skipped.attempts[0].reason
    assert "its breaker is open (unauthorized)" in stuck.error.message
    client.erase(owner="u")
    assert SECRET not in dump(sandbox)


def test_erasing_a_polled_job_cancels_it_at_the_provider(sandbox, client):
    server, _ = use_replicate(sandbox)
    job = client.enqueue(SECRET)
    with sandbox.working():
        until_saved(sandbox, server)
    client.erase(job.id)
    assert SECRET not in dump(sandbox)
    sandbox.drain()
    assert server.jobs[0].cancelled


def test_an_erase_that_the_store_cuts_short_can_be_repeated(
    s3_sandbox, bucket, bare_cli, store_proxy
):
    job = run(s3_sandbox, **private(route="image"))
    store_proxy.cut()
    assert "objects are left" in bare_cli("erase", job.id, code=1).stderr
    assert (s3_sandbox.client.list(), len(objects(bucket))) == ([], 3)
    store_proxy.mend()
    assert bare_cli.json("erase", job.id) == {"jobs": 0, "objects": 3}


def test_an_enqueue_whose_inputs_were_erased_under_it_is_refused(sandbox, client):
    uploaded = Enqueue(client._backend, [private(route="image")])
    assert client.erase(owner="u") == Erased(jobs=0, objects=1)
    with pytest.raises(InvalidRequest, match="their owner was erased"):
        uploaded.send()


def test_retention_erases_only_its_routes_old_finished_jobs(sandbox, client, sql):
    other = run(sandbox, route="image")
    sandbox.apply(routes("a", kind="image"))
    old, young = run(sandbox, inputs=[picture()]), run(sandbox)
    queued = client.enqueue("x", start_at=timedelta(1))
    sql("UPDATE orchestrator.generations SET created_at = now() - interval '9 days'")
    age = "UPDATE orchestrator.generations SET finished_at = now() - %s WHERE id = %s"
    for job, days in ((other, 9), (old, 8), (young, 6)):
        sql(age, timedelta(days), job.id)
    sandbox.worker().process_one(young.id)
    assert len(client.list()) == 4  # By default nothing expires.
    assert sandbox.apply(routes("a", kind="image", route="retention = '1 week'")) == [
        "~ routes.main: retention unset -> 7d",
        "! routes.main: its retention erases 1 of its finished jobs at once",
    ]
    with sandbox.working():
        until(lambda: not any(old.id in name for name in stored_files(sandbox)))
    assert [job.id for job in client.list()] == [queued.id, young.id, other.id]
    assert (len(stored_files(sandbox)), client.usage(by=())[0].attempts) == (4, 3)


@pytest.mark.parametrize("retention", ["30", "'30'", "'6m'", "'6M'", "'1y'"])
def test_retention_needs_a_unit_that_cannot_be_mistaken(sandbox, retention):
    with pytest.raises(ConfigError, match="retention: expected a time with a clear unit"):
        sandbox.apply(routes("a", route=f"retention = {retention}"))


def test_a_dead_leases_objects_are_removed_and_its_successors_kept(
    s3_sandbox, bucket, bare_cli, store_proxy
):
    job = s3_sandbox.client.enqueue("x", route="image")
    store_proxy.hold(PNG)
    worker = bare_cli.worker("--lease", 1)
    [thumbnail] = until(lambda: objects(bucket))
    worker.signal(signal.SIGKILL)
    with s3_sandbox.working():
        [output] = s3_sandbox.client.wait(job.id, 30).outputs
        until(lambda: thumbnail not in objects(bucket))
    assert objects(bucket) == [f"app/{output.key}", f"app/{output.thumbnail_key}"]


def test_what_a_cancelled_jobs_dead_worker_left_is_removed(sandbox, client, by_hand):
    client.enqueue("x", route="image")
    [lease] = by_hand.claim()
    client.cancel(lease.id)
    sandbox.drain()
    leave_output(sandbox, lease)  # After the first sweep.
    with sandbox.working():
        until(lambda: stored_files(sandbox) == [])


def test_an_erased_jobs_late_upload_is_removed_even_across_a_restart(sandbox, client, by_hand, sql):
    client.enqueue("x", route="image")
    [lease] = by_hand.claim()
    assert by_hand.pool.run(erasure.erase_job(lease.id)) == 0  # It must be cancelled first.
    sql("UPDATE orchestrator.leases SET granted_in = 0")
    client.erase(lease.id)
    leave_output(sandbox, lease)
    with sandbox.working():
        until(lambda: stored_files(sandbox) == [])


def test_an_enqueue_is_refused_once_upkeep_may_have_given_its_inputs_up(sandbox, sql):
    [row] = sql("""SELECT orchestrator.enqueue_many(json_build_array(json_build_object(
        'id', orchestrator.first_id_at(now() - interval '23.5 h'), 'route', 'image', 'prompt', 'x',
        'owner', 'u', 'inputs', '[{}]'::json)), false) AS answer""")
    assert "the upload took a day" in row["answer"]["problems"][0]["message"]


def test_inputs_are_removed_once_their_enqueue_is_rolled_back_and_not_before(sandbox, client, sql):
    with psycopg.connect(sandbox.database_url) as slow:
        job = client.enqueue("x", route="image", owner="slow", inputs=[picture()], connection=slow)
        kept = stored_files(sandbox)
        rolled_back(sandbox)
        still_uploading = Enqueue(client._backend, [private(route="image")])
        assert len(stored_files(sandbox)) == 3
        sandbox.drain()
        assert len(stored_files(sandbox)) == 2
    jobs = [job, *still_uploading.send()]
    sql("UPDATE orchestrator.uploads SET due_at = now()")
    sandbox.drain()
    assert [job.status for job in client.wait_many(jobs)] == ["succeeded"] * 2
    assert set(kept) < set(stored_files(sandbox))
    assert sql("SELECT * FROM orchestrator.uploads") == []


def test_the_inputs_of_a_client_that_died_are_removed_after_a_day(sandbox, client, sql):
    Enqueue(client._backend, [private(route="image")])
    sql("UPDATE orchestrator.uploads SET due_at = due_at - interval '1 day'")
    sandbox.drain()
    assert stored_files(sandbox) == []


def test_commits_that_race_the_sweep_keep_their_inputs(sandbox, client):
    def enqueue_one(number):
        with psycopg.connect(sandbox.database_url) as connection:
            client.enqueue("x", route="image", inputs=[picture()], connection=connection)
            if number % 2:
                connection.rollback()

    with sandbox.working(), ThreadPoolExecutor(4) as threads:
        list(threads.map(enqueue_one, range(120)))
        jobs = client.wait_many(client.list(limit=120), 60)
        until(lambda: len(stored_files(sandbox)) == 60 * 3)
    assert [job.status for job in jobs] == ["succeeded"] * 60


def test_another_database_with_the_same_owner_keeps_its_objects(sandbox, orchestrator_databases):
    with orchestrator_databases.fresh() as url, Sandbox(url, sandbox.storage_url) as other:
        run(other, **private(route="image"))
    Path(sandbox.storage_url, "outputs", "stray").write_text("no row names it")
    theirs = stored_files(sandbox)
    run(sandbox, **private(route="image"))
    rolled_back(sandbox)
    assert sandbox.client.erase(owner="u") == Erased(jobs=1, objects=4)
    sandbox.drain()
    assert stored_files(sandbox) == theirs


def test_a_restored_copy_leaves_what_finished_in_the_original(
    sandbox, client, by_hand, orchestrator_databases
):
    client.enqueue("x", route="image")
    [lease] = by_hand.claim()
    key = leave_output(sandbox, lease)
    with psycopg.connect(sandbox.database_url) as connection:
        client.enqueue("x", route="image", inputs=[picture()], connection=connection)
        files = stored_files(sandbox)
        with copy_of(sandbox, orchestrator_databases) as copy:
            take_over(copy)
            copy.drain()
        connection.rollback()
    assert (stored_files(sandbox), key in files, len(files)) == (files, True, 2)
    take_over(sandbox)  # The same in the original does remove them.
    sandbox.drain()
    assert stored_files(sandbox) == []
