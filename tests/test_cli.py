"""The commands, run as a user runs them."""

import csv
import json
from pathlib import Path
from signal import SIGHUP, SIGINT, SIGTERM

import psycopg
import pytest

from orchestrator.cli import starter
from orchestrator.client import doctor
from orchestrator.client.admin import parse_routes
from orchestrator.testing import Gate, Reply
from tests.support.s3 import free_port
from tests.support.samples import left_half_mask, opened, picture, routes, run


def manifest(folder):
    with (folder / "manifest.csv").open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def test_every_flag_reaches_the_job_and_json_has_its_documented_form(sandbox, cli):
    sandbox.apply(routes("a, supports = ['seed']", kind="image", route="allow_params = ['q', 'z']"))
    (cli.cwd / "in.png").write_bytes(picture())
    (cli.cwd / "mask.png").write_bytes(left_half_mask())
    flags = "--owner u1 --key k --priority high --input in.png --input in.png --mask mask.png"
    flags += " --size 64x32 -n 2 --seed 0 --param q=low --param z=3"
    job_id = cli("enqueue", "a fox", *flags.split()).stdout.strip()
    cli("worker", "--drain")

    job = cli.json("show", job_id)
    assert job["params"] == {"size": "64x32", "n": 2, "seed": 0, "q": "low", "z": 3}
    assert (job["owner"], job["key"], job["priority"], len(job["inputs"])) == ("u1", "k", "high", 2)
    assert (job["status"], job["error"], job["warnings"], job["metadata"]) == (
        "succeeded",
        None,
        [],
        {},
    )
    assert job["attempts"][0].keys() >= {"provider", "model", "outcome", "error", "latency_ms"}
    assert job["outputs"][0].keys() == {
        *("kind", "key", "thumbnail_key", "mime_type", "width", "height", "size_bytes", "sha256")
    }
    saved = cli("download", job_id, "--out", "o", "--thumbnails").stdout.split()
    assert [opened((cli.cwd / path).read_bytes()).format for path in saved] == ["PNG", "WEBP"] * 2


def test_show_tells_why_a_job_went_where_it_did_and_what_it_cost(sandbox, cli):
    members = "off", "a, tier = 1", "b, tier = 2, cost = 0.003"
    sandbox.apply(routes(*members, off="api_key_env = 'UNSET_KEY'"))
    sandbox.simulator.provider("a").always(Reply(hang_up="before"))
    shown = cli("show", run(sandbox, "a \x1b[2J fox").id).stdout
    assert "attempt 1 at a/m: unknown" in shown
    assert "tier 1; off/m skipped: no worker has a key in UNSET_KEY" in shown
    assert "tier 2; a/m failed before" in shown
    assert "$0.003, plus 1 attempt of unknown price" in shown
    assert "\x1b" not in shown


def test_generate_runs_its_own_job_and_no_other(sandbox, cli):
    other = sandbox.client.enqueue("older", route="text")
    assert cli("generate", "a fox", "--route", "text").stdout == "A simulated answer to: a fox\n"
    assert [path.suffix for path in cli.cwd.iterdir()] == [".txt"]
    assert sandbox.client.get(other.id).status == "queued"


@pytest.mark.parametrize(
    ("env", "cause"), [({}, "no worker has a key in KEY"), ({"KEY": "wrong"}, "unauthorized")]
)
def test_generate_cancels_its_job_when_every_member_is_down(sandbox, cli, env, cause):
    sandbox.apply(routes("a", a="api_key_env = 'KEY'"))
    sandbox.simulator.provider("a").api_key = "right"
    assert cause in cli("generate", "a fox", code=1, **env).stderr.splitlines()[-1]
    assert [job.status for job in sandbox.client.list()] == ["cancelled"]
    cli("generate", "a fox", KEY="right")


@pytest.mark.parametrize("signal", [SIGINT, SIGTERM, SIGHUP])
def test_an_interrupted_generate_leaves_nothing_to_be_bought(sandbox, cli, signal):
    sandbox.provider.always(Reply(gate=Gate()))
    process = cli.start("generate", "a fox", "--route", "image")
    sandbox.provider.wait_for_calls(1)
    process.signal(signal)
    assert process.exit_code() == 130
    [job] = sandbox.client.list()
    assert (job.status, job.attempts[0].outcome) == ("cancelled", "cancelled")


def test_generate_says_what_it_waits_for(sandbox, cli):
    sandbox.provider.always(Reply.error(429, headers={"Retry-After": "300"}))
    cli.start("generate", "a fox", "--route", "text").wait_for("waiting", "it is rate-limited")


def test_wait_says_what_it_waits_for_and_exits_1_on_failure(sandbox, cli):
    sandbox.provider.always(Reply.error(400, "moderation_blocked"))
    waiting = cli.start("enqueue", "a fox", "--route", "image", "--wait", "--json")
    waiting.wait_for("no worker is running")
    sandbox.drain()
    assert waiting.exit_code() == 1
    assert json.load(waiting.popen.stdout)["error"]["code"] == "content_policy"


def test_cancel_retry_and_list(sandbox, cli):
    sandbox.drain()  # A worker that has just stopped is not one that is running.
    job = sandbox.client.enqueue("a fox", route="text", owner="u1")
    assert "no worker is running" in cli("show", job.id).stdout
    assert cli.json("cancel", job.id)["status"] == "cancelled"
    assert "cancelled" in cli("download", job.id, code=1).stderr
    again = cli("retry", job.id).stdout.strip()
    sandbox.drain()
    assert "too late" in cli("cancel", again, code=1).stderr
    assert [line.split()[:2] for line in cli("list", "--owner", "u1").stdout.splitlines()] == [
        *(["ID", "STATUS"], [again, "succeeded"], [job.id, "cancelled"])
    ]
    assert cli.json("list", "--status", "succeeded")["outputs"] == [
        {"kind": "text", "text": "A simulated answer to: a fox"}
    ]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["enqueue"], "either a prompt or --file"),
        (["enqueue", "x", "--route", "imgae"], "choose from: image, text"),
        (["enqueue", "x", "--owner", ""], "owner must be"),
        (["enqueue", "x", "--param", "q"], "NAME=VALUE"),
        (["enqueue", "--file", "none.csv"], "none.csv: it cannot be read"),
        (["generate", "x", "--route", "text", "--out", "/dev/null/x"], "cannot make the folder"),
        (["generate", "x", "--route", "text", "--out", "fox.png"], "--out names a folder"),
        (["worker", "--leese", "3"], "No such option"),
        (["show", "17"], "is not a job id"),
        (["list", "--status", "faild"], "did you mean 'failed'"),
        (["list", "--owner", ""], "owner must be"),
        (["apply", "none.toml"], "none.toml: No such file"),
        (["worker", "--lease", "0"], "the lease must be"),
    ],
)
def test_bad_input_is_one_line_and_exit_2(sandbox, cli, arguments, message):
    done = cli(*arguments, code=2)
    [line] = done.stderr.splitlines()
    assert message in line
    assert (done.stdout, sandbox.client.list()) == ("", [])


def test_an_unreachable_database_is_one_line_and_exit_1(cli):
    url = f"postgres://me:hunter2@127.0.0.1:{free_port()}/db"
    [line] = cli("list", code=1, ORCHESTRATOR_DATABASE_URL=url).stderr.splitlines()
    assert "Connection refused" in line
    assert "hunter2" not in line


def test_a_file_with_bad_rows_names_each_and_enqueues_nothing(sandbox, cli):
    rows = ["prompt,n,input", "good,1,", "fox,many,", "fox,9,", ",2,", "fox,1,missing.png"]
    (cli.cwd / "jobs.csv").write_text("\n".join(rows))
    lines = cli("enqueue", "--file", "jobs.csv", "--route", "image", code=2).stderr.splitlines()
    assert [line.split(":")[0].strip() for line in lines[1:]] == [f"line {n}" for n in (3, 4, 5, 6)]
    assert sandbox.client.list() == []


def test_a_file_runs_to_a_manifest_and_a_rerun_adds_nothing(sandbox, cli):
    refusal = Reply.error(400, "moderation_blocked")
    sandbox.provider.always(lambda call: refusal if call.prompt == "bad" else Reply())
    (cli.cwd / "jobs.csv").write_text("Key;Prompt;Route;N\n../a;=1+1;;2\nb;bad;;\nc;é;text;\n")
    cli.worker()
    command = ["enqueue", "--file", "jobs.csv", "--route", "image", "--wait", "--out", "out"]
    first = cli(*command, code=1)
    assert "3/3" in first.stderr
    assert "2 succeeded, 1 failed" in first.stderr
    rows = manifest(cli.cwd / "out")
    assert [(row["line"], row["key"], row["prompt"], row["status"]) for row in rows] == [
        ("2", "../a", "'=1+1", "succeeded"),
        ("3", "b", "bad", "failed"),
        ("4", "c", "é", "succeeded"),
    ]
    assert rows[1]["notes"].startswith("content_policy")
    files = {name for row in rows for name in row["files"].split()}
    assert {path.name for path in (cli.cwd / "out").iterdir()} == files | {"manifest.csv"}
    assert len(files) == 3

    assert cli(*command, code=1).stdout == first.stdout
    assert (len(sandbox.provider.calls), manifest(cli.cwd / "out")) == (3, rows)


def test_an_interrupted_wait_still_writes_the_manifest(cli):
    (cli.cwd / "jobs.txt").write_text("a fox\na hare\n")
    waiting = cli.start("enqueue", "--file", "jobs.txt", "--route", "text", "--out", "out")
    waiting.wait_for("no worker is running").signal(SIGTERM)
    assert waiting.exit_code() == 130
    waiting.wait_for("2 jobs still to run")
    cli.worker()
    (cli.cwd / "more.txt").write_text("a fox\n")
    other = cli("enqueue", "--file", "more.txt", "--route", "text", "--out", "out")
    assert "manifest-2.csv" in other.stderr
    assert [row["status"] for row in manifest(cli.cwd / "out")] == ["queued", "queued"]
    assert "use --file jobs.txt" in cli("enqueue", "jobs.txt", "--route", "text", code=2).stderr


def test_prompts_from_standard_input(cli):
    done = cli("enqueue", "--file", "-", "--route", "text", "--json", input="a fox\na hare\n")
    assert [json.loads(line)["prompt"] for line in done.stdout.splitlines()] == ["a fox", "a hare"]


def test_a_dry_run_changes_nothing(sandbox, cli):
    (cli.cwd / "r.toml").write_text(routes("a").replace("{simulator}", sandbox.simulator.url))
    assert "+ routes.main: a/m" in cli("apply", "r.toml", "--dry-run").stdout
    assert [route["route"] for route in cli.json("status")["routes"]] == ["image", "text"]


def test_status_and_doctor_name_what_is_wrong(sandbox, cli):
    assert cli.json("doctor")["ok"]
    sandbox.apply(routes("a", "b, tier = 1", b="api_key_env = 'UNSET_KEY'"))
    sandbox.simulator.provider("a").always(Reply.error(429, "insufficient_quota"))
    sandbox.client.enqueue("a fox")
    assert "quota" in cli("worker", "--drain", code=1).stderr.splitlines()[-1]
    assert "down: its breaker is open (quota" in cli("status").stdout
    assert cli.json("status")["routes"][0]["queued"] == 1
    results = {c["check"]: c["result"] for c in cli.json("doctor", code=1)["checks"]}
    assert (results["store"], results["provider a"], results["provider b"]) == (
        "ok",
        "warning",
        "failed",
    )


def test_doctor_tries_each_address_and_key_and_buys_nothing(sandbox, cli):
    keyed = "kind = 'gemini'\napi_key_env = 'KEY'"
    dead = f"kind = 'cog'\nbase_url = 'http://127.0.0.1:{free_port()}'"
    sandbox.apply(routes("good", "stale", "dead", "odd", good=keyed, stale=keyed, dead=dead))
    good, stale, odd = map(sandbox.simulator.provider, ("good", "stale", "odd"))
    good.api_key = "the-key"
    stale.intercept = lambda call: Reply.error(403, message="the-key was revoked")
    odd.intercept = lambda call: Reply(status=404, body=b"")
    checks = cli.json("doctor", code=1, KEY="the-key")["checks"]
    found = {c["check"].removeprefix("provider "): (c["result"], c["detail"]) for c in checks}
    assert found["good"] == ("ok", "its key works, and it has its members' models")
    assert found["stale"] == ("failed", "unauthorized: HTTP 403: [redacted] was revoked")
    assert found["odd"] == ("warning", "it answers, but lists no models: HTTP 404")
    assert found["dead"][0] == "failed" and "connection refused" in found["dead"][1]
    assert good.calls + stale.calls + odd.calls == []


@pytest.mark.parametrize("vendors", [starter.VENDORS, *([vendor] for vendor in starter.VENDORS)])
def test_init_writes_a_valid_member_for_each_key(vendors):
    environ = {vendor.variable: "the-key" for vendor in vendors}
    config = parse_routes(starter.routes_text(starter.vendors_with_keys(environ), environ), Path())
    names = [vendor.name for vendor in vendors]
    assert list(config.providers) == names
    assert {m.provider for route in config.routes.values() for m in route.members} == set(names)


def test_init_keeps_a_gateways_key_away_from_the_vendor():
    environ = {"ANTHROPIC_API_KEY": "k", "ANTHROPIC_BASE_URL": "https://gateway.example"}
    environ |= {"FAL_KEY": "k", "FAL_QUEUE_RUN_HOST": "queue.example"}
    config = parse_routes(starter.routes_text(starter.vendors_with_keys(environ), environ), Path())
    addresses = [entry.base_url for entry in config.providers.values()]
    assert addresses == ["https://gateway.example/v1", "https://queue.example"]


def test_init_never_overwrites(cli):
    (cli.cwd / "routes.toml").write_text("mine")
    cli("init")
    assert (cli.cwd / "routes.toml").read_text() == "mine"


def test_doctor_names_the_oldest_transaction(sandbox, monkeypatch):
    for name, value in sandbox.env.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(doctor, "LONG_TRANSACTION", 0)
    with psycopg.connect(sandbox.database_url, application_name="forgetful") as connection:
        connection.execute("SELECT 1")
        details = {finding.check: finding.detail for finding in doctor.diagnose()}
        assert f"process {connection.info.backend_pid} (forgetful)" in details["transactions"]
