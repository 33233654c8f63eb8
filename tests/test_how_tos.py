"""Follows the how-to pages, with their own shell samples, and checks what they say comes of it."""

import csv
import os
import shutil
from datetime import timedelta
from signal import SIGTERM

import pytest

from orchestrator import Client, Worker
from orchestrator.settings import cluster_in
from orchestrator.testing import Gate, Reply
from tests.support.manual import Reader, blocks, path_of_programs
from tests.support.processes import until
from tests.support.samples import picture, routes, run, statuses, stored_files, story

OLD_KEY, NEW_KEY = "sk-the-old-key-0001", "sk-the-new-key-0002"


def test_a_backend_is_set_up(orchestrator_databases, bare_cli, server, tmp_path):
    with (
        orchestrator_databases.fresh(migrated=False) as url,
        Reader("backend.md", bare_cli) as page,
    ):
        printed = page.run(
            "orchestrator migrate",
            ORCHESTRATOR_DATABASE_URL=url,
            ORCHESTRATOR_STORAGE_URL=str(tmp_path / "objects"),
            OPENAI_API_KEY=OLD_KEY,
            OPENAI_BASE_URL=server.base_url,
        )
    assert "wrote, read and deleted" in printed
    assert (len(server.other_calls), server.calls) == (1, [])


def test_a_spreadsheet_is_run_dropped_and_redone(sandbox, client, cli):
    provider = sandbox.provider
    with Reader("spreadsheet.md", cli) as page, sandbox.working():
        [sheet] = blocks(page.page, "csv")
        (cli.cwd / "prompts.csv").write_text(sheet, encoding="utf-8-sig", newline="\r\n")
        assert "2 jobs" in page.run("--dry-run")

        refusal = Reply.error(400, "moderation_blocked")
        provider.always(
            lambda call: refusal if "hare" in call.prompt else Reply(images=[picture()])
        )
        assert "1 failed" in page.run("--out results", code=1)
        client.enqueue("one more", route="image", owner="catalogue", start_at=timedelta(days=1))
        assert "Cancelled 1 job" in page.run("orchestrator cancel")

        provider.always(Reply(images=[picture()]))
        assert "2 succeeded" in page.run("--out results")
        assert "2 attempts" in page.run("orchestrator usage")
    assert sum("fox" in call.prompt for call in provider.calls) == 1
    with (cli.cwd / "results/manifest.csv").open(encoding="utf-8-sig") as file:
        saved = [cli.cwd / "results" / row["files"] for row in csv.DictReader(file)]
    assert [path.read_bytes() for path in saved] == [picture()] * 2


def test_the_runbook(sandbox, client, cli):
    with Reader("runbook.md", cli) as page:
        for task in (outage, key_in_a_file, key_in_a_variable, api_key, complaint, deletion):
            task(page, sandbox, client, cli)


def use_openai(sandbox, entry=""):
    sandbox.apply(routes("openai", kind="image", route="max_failover = 0", openai=entry))
    provider = sandbox.simulator.provider("openai")
    provider.always(Reply(images=[picture()]))
    return provider


def outage(page, sandbox, client, cli):
    use_openai(sandbox).script(Reply.error(503))
    assert run(sandbox).status == "failed"
    page.run("orchestrator disable")
    assert "disabled" in cli("status").stdout
    assert "Retried 1 job" in page.run("orchestrator enable")
    sandbox.drain()
    assert statuses(client) == {"failed": 1, "succeeded": 1}


def key_in_a_file(page, sandbox, client, cli):
    key_file = cli.cwd / "openai.key"
    key_file.write_text(OLD_KEY)
    provider = use_openai(sandbox, f'api_key_file = "{key_file}"')

    def key_of_a_new_job():
        assert story(client.wait(client.enqueue("a fox").id, 60)) == [("openai", "succeeded")]
        return provider.calls[-1].headers["authorization"].split()[1]

    with sandbox.working():
        assert key_of_a_new_job() == OLD_KEY
        page.run("openai.key.new", NEW_KEY=NEW_KEY)
        until(lambda: key_of_a_new_job() == NEW_KEY)


def key_in_a_variable(page, sandbox, client, cli):
    provider, gate = use_openai(sandbox, 'api_key_env = "OPENAI_API_KEY"'), Gate()
    provider.script(Reply(gate=gate))
    provider.calls.clear()
    old = cli.worker(OPENAI_API_KEY=OLD_KEY)
    in_flight = client.enqueue("a fox")
    provider.wait_for_calls(1)
    provider.api_key = NEW_KEY  # The call in flight has been let in.
    page.run("orchestrator doctor", NEW_KEY=NEW_KEY)
    new = cli.worker(OPENAI_API_KEY=NEW_KEY)
    old.signal(SIGTERM)
    old.wait_for("finishing the jobs in flight")
    gate.open()
    for job in client.wait_many([in_flight, client.enqueue("a hare")], 60):
        assert story(job) == [("openai", "succeeded")]
    new.signal(SIGTERM)
    assert (old.exit_code(), new.exit_code()) == (0, 0)
    provider.api_key = None


def api_key(page, sandbox, client, cli):
    old = client.create_key(owner="user-1")
    assert old.id in page.run("keys create")
    page.run("keys revoke", OLD_KEY_ID=old.id)
    [working] = (key for key in client.list_keys() if not key.revoked_at)
    assert working.id in (cli.cwd / "new.key").read_text()


def complaint(page, sandbox, client, cli):
    use_openai(sandbox).script(Reply(hang_up="midway"))
    run(sandbox, owner="user-1", key="order-17")
    assert "openai/m: unknown" in page.run("orchestrator show")


def deletion(page, sandbox, client, cli):
    files = stored_files(sandbox)
    run(sandbox, owner="user-1")
    assert "Erased 2 jobs and 2 objects" in page.run("--account")
    assert (stored_files(sandbox), client.list_keys(), client.usage(owner="user-1")) == (
        files,
        [],
        [],
    )
    assert ",user-1,openai,2," in (cli.cwd / "user-1-usage.csv").read_text()


def test_backups_are_restored(s3_sandbox, bucket, orchestrator_databases, bare_cli):
    if not shutil.which("aws", path=path_of_programs()):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("`make aws` installs that command")
    with Reader("backup.md", bare_cli) as page:
        of_a_server(page, s3_sandbox, bucket, orchestrator_databases)
        try:
            of_a_home(page, s3_sandbox, bare_cli)
        finally:
            for folder in bare_cli.cwd.rglob("postgres"):
                cluster_in(folder.parent).stop()


def of_a_server(page, sandbox, bucket, databases):
    sandbox.provider.always(Reply(images=[picture()]))
    done = run(sandbox, route="image")
    queued = sandbox.client.enqueue("a hare", route="image", inputs=[picture()])
    env = sandbox.env | {"BACKUP_URL": f"s3://{bucket.name}/backup"}
    page.run("pg_dump", **env)

    with databases.fresh(migrated=False) as url, Client(url, sandbox.storage_url) as copy:
        assert done.id in page.run("--as copy", COPY_DATABASE_URL=url, **env)
        assert copy.get(queued.id).status == "cancelled"
        assert copy.erase(owner="default").objects == 0

    assert len(bucket.objects.filter(Prefix="app/").delete()[0]["Deleted"]) == 3
    with databases.fresh(migrated=False) as url, Client(url, sandbox.storage_url) as client:
        page.run("$NEW_DATABASE_URL", NEW_DATABASE_URL=url, **env)
        assert client.read(client.get(done.id).outputs[0]) == picture()
        assert Worker(url, sandbox.storage_url).process_one(queued.id).status == "succeeded"
        assert client.erase(owner="default").objects == 5


def of_a_home(page, sandbox, cli):
    text = routes("simulated", kind="image").replace("{simulator}", sandbox.simulator.url)
    (cli.cwd / "routes.toml").write_text(text)
    cli("apply", "routes.toml")
    with Client(home=cli.cwd / ".orchestrator") as first:
        job = Worker(home=cli.cwd / ".orchestrator").process_one(first.enqueue("a fox").id)
        page.run("tar -czf")
        page.run("tar -xzf")
        with Client(home=cli.cwd / "restored/.orchestrator") as second:
            assert second.read(second.get(job.id).outputs[0]) == picture()
            assert second.erase(job.id).objects == 2
        assert first.read(first.get(job.id).outputs[0]) == picture()
