"""A database that was restored from a dump, beside the original or in its place."""

import json
import subprocess
from contextlib import contextmanager

import psycopg
import pytest

from orchestrator import Client, ConfigError, Erased
from orchestrator.db.binaries import find_binaries
from orchestrator.settings import cluster_in
from tests.support.polled import until_saved, use_replicate
from tests.support.samples import picture, run, stored_files


@pytest.fixture
def restored(sandbox, orchestrator_databases, cli):
    """Gives a client of the restored database, and points the commands at it."""

    @contextmanager
    def restore():
        programs = find_binaries()
        dump = subprocess.check_output([programs / "pg_dump", "-Fc", sandbox.database_url])
        with orchestrator_databases.fresh(migrated=False) as url:
            subprocess.run([programs / "pg_restore", "-d", url], input=dump, check=True)
            cli.env["ORCHESTRATOR_DATABASE_URL"] = url
            with Client(url, sandbox.storage_url) as client:
                yield client

    return restore


def execute(cli, statement):
    with psycopg.connect(cli.env["ORCHESTRATOR_DATABASE_URL"], autocommit=True) as connection:
        cursor = connection.execute(statement)
        return cursor.fetchone()[0] if cursor.description else None


def expire_all(cli):
    execute(cli, """UPDATE orchestrator.snapshots SET spec = spec || '{"retention": 0.001}'""")
    return cli("worker", "--drain")


def test_it_deletes_no_object_until_it_is_told_that_it_is_the_original(sandbox, cli, restored):
    job = run(sandbox, route="image", inputs=[picture()])
    files = stored_files(sandbox)
    with restored() as client:
        assert "--as copy" in cli("restored").stderr
        assert "orchestrator restored" in cli("migrate").stderr
        assert "orchestrator restored" in cli("doctor").stdout
        with pytest.raises(ConfigError, match="nothing was erased"):
            client.erase(job.id)
        assert "orchestrator restored" in expire_all(cli).stderr
        assert (client.list(), stored_files(sandbox), len(files)) == ([], files, 3)

        cli("restored", "--as", "original")
        cli("worker", "--drain")
        assert stored_files(sandbox) == []


def test_a_copy_buys_nothing_again_and_deletes_only_its_own(sandbox, client, cli, restored):
    run(sandbox, route="image")
    client.enqueue("queued at the backup", route="image", inputs=[picture()])
    with restored() as copy:
        sandbox.drain()
        files = stored_files(sandbox)
        assert "Cancelled 1 unfinished job" in cli("restored", "--as", "copy").stderr
        own = copy.enqueue("the copy's own", route="image")
        cli("restored", "--as", "copy")
        cli("worker", "--drain")
        assert [call.prompt for call in sandbox.provider.calls[2:]] == [own.prompt]
        assert copy.erase(owner="default") == Erased(jobs=3, objects=2)
        cli("worker", "--drain")
    assert stored_files(sandbox) == files


def test_a_copy_leaves_the_originals_remote_jobs_and_webhooks_alone(sandbox, client, cli, restored):
    provider, gate = use_replicate(sandbox)
    hook = json.dumps({"events": ["cancelled"]})
    job = client.enqueue("a fox")
    with sandbox.working():
        until_saved(sandbox, provider)
        with restored() as copy:
            execute(cli, f"INSERT INTO orchestrator.webhooks VALUES ('app', '{hook}')")
            cli("restored", "--as", "copy")
            assert execute(cli, "SELECT count(*) FROM orchestrator.deliveries") == 0
            cli("worker", "--drain")
            assert copy.get(job.id).status == "cancelled"
        gate.open()
        assert client.wait(job.id, 60).status == "succeeded"
    assert [remote.cancelled for remote in provider.jobs] == [False]


def test_it_can_be_given_another_store(sandbox, client, cli, restored, tmp_path):
    client.enqueue("a fox", route="image")
    with restored() as original:
        cli.env["ORCHESTRATOR_STORAGE_URL"] = str(tmp_path / "other")
        assert "orchestrator restored" in cli("list", code=2).stderr
        assert "will run its 1 unfinished job" in cli("restored", "--as", "original").stderr
        cli("worker", "--drain")
        with pytest.raises(ConfigError, match="keeps its objects in"):
            original.list()
    assert (len(list(tmp_path.glob("other/outputs/*/*/*/*"))), stored_files(sandbox)) == (2, [])


def test_a_database_at_work_is_not_made_a_copy(client, cli):
    job = client.enqueue("a fox", route="text")
    cli.worker("--route", "image")
    assert "workers are running" in cli("restored", "--as", "copy", code=2).stderr
    assert client.get(job.id).status == "queued"


def test_a_crash_and_a_vacuum_are_no_restore(bare_cli):
    bare_cli("init")
    cluster = cluster_in(bare_cli.cwd / ".orchestrator")
    try:
        with psycopg.connect(cluster.conninfo(), autocommit=True) as connection:
            connection.execute("VACUUM (FULL, FREEZE) orchestrator.installation")
        cluster.stop("immediate")
        assert "for the original" in bare_cli("restored").stderr
    finally:
        cluster.stop()
