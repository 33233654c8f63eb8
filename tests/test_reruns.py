"""Running a file of jobs again: after an interrupt, for its failed rows, and anew."""

import csv
from signal import SIGKILL

from orchestrator.testing import Reply
from tests.support.samples import picture

COMMAND = ["enqueue", "--file", "jobs.csv", "--route", "text", "--out", "out"]


def manifest(cli, *columns):
    [path] = (cli.cwd / "out").glob("manifest*")
    with path.open(encoding="utf-8-sig", newline="") as file:
        return [tuple(map(row.get, columns)) for row in csv.DictReader(file)]


def bought(sandbox):
    return sorted(call.prompt for call in sandbox.provider.calls)


def refuse(sandbox, *prompts):
    refusal = Reply.error(400, "moderation_blocked")
    sandbox.provider.always(lambda call: refusal if call.prompt in prompts else Reply())


def test_a_file_without_keys_is_picked_up_until_it_has_succeeded(sandbox, cli):
    jobs = cli.cwd / "jobs.csv"
    jobs.write_text("SKU,Prompt\n1,fox\n2,fox\n3,rude\n4,flaky\n")
    killed = cli.start(*COMMAND).wait_for("Enqueued 4 jobs")
    killed.signal(SIGKILL)
    killed.exit_code()
    assert cli.json(*COMMAND, "--dry-run")["repeats"] == 4
    refuse(sandbox, "rude", "flaky")
    sandbox.drain()
    with sandbox.working():
        assert "repeat the command." in cli(*COMMAND, code=1).stderr
        refuse(sandbox, "rude")
        sandbox.provider.calls.clear()
        jobs.write_text("SKU,Prompt\n3,polite\n1,fox\n4,flaky\n2,fox\n")
        assert "4 succeeded" in cli(*COMMAND).stderr
        assert bought(sandbox) == ["flaky", "polite"]
        assert manifest(cli, "key", "prompt") == [
            ("", p) for p in ("polite", "fox", "flaky", "fox")
        ]
        assert "Enqueued 4 jobs." in cli(*COMMAND).stderr
    assert len(sandbox.client.list(status="succeeded")) == 8


def test_other_flags_or_another_input_make_another_job(sandbox, cli):
    (cli.cwd / "jobs.csv").write_text("prompt,input\nfox,fox.png\n")
    for size, flags, new in [(8, [], 1), (8, [], 0), (9, [], 1), (9, ["--seed", 1], 1)]:
        (cli.cwd / "fox.png").write_bytes(picture(size=(size, size)))
        waiting = cli.start(*COMMAND, *flags).wait_for(f"Enqueued {new} job")
        waiting.signal(SIGKILL)
        waiting.exit_code()


def test_a_refused_file_is_no_unfinished_run(cli):
    (cli.cwd / "jobs.csv").write_text("prompt,n\nfox,99\n")
    cli(*COMMAND, code=2)
    assert "--retry needs" in cli(*COMMAND, "--retry", code=2).stderr


def test_rows_with_keys_are_retried_on_request_and_end_up_in_the_same_manifest(sandbox, cli):
    (cli.cwd / "jobs.csv").write_text("key,prompt\na,one\nb,two\nc,fine\n")
    refuse(sandbox, "one", "two")
    with sandbox.working():
        assert "with --retry" in cli(*COMMAND, code=1).stderr
        assert "Retried 2 jobs" in cli(*COMMAND, "--retry", code=1).stderr
        refuse(sandbox)
        cli("retry", "--error-code", "content_policy")
        assert "3 succeeded" in cli(*COMMAND).stderr
    assert bought(sandbox) == ["fine", *["one"] * 3, *["two"] * 3]
    assert manifest(cli, "key", "status") == [(key, "succeeded") for key in "abc"]
    assert all((cli.cwd / "out" / name).exists() for [name] in manifest(cli, "files"))


def test_a_job_is_found_by_its_key_and_names_its_retry(client, cli):
    job = client.cancel(client.enqueue("a fox", route="text", owner="ann", key="order-17").id)
    assert cli.json("show", "--owner", "ann", "--key", "order-17")["retried_as"] is None
    retry = client.retry(job.id)
    assert f"{retry.id} (queued)" in cli("show", "--owner", "ann", "--key", "order-17").stdout
    assert "name its --owner" in cli("show", "--key", "order-17", code=2).stderr
    assert "no job" in cli("show", job.id, "--owner", "bob", code=2).stderr
