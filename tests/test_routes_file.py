from pathlib import Path

import pytest

from orchestrator import ConfigError, InvalidRequest
from orchestrator.client.admin import parse_routes, read_routes
from orchestrator.testing import Reply
from tests.support.samples import routes, run, story

SECRET = "sk-live-abcdefghijklmnop1234"


def parse(text):
    return parse_routes(text.replace("{simulator}", "http://127.0.0.1:1"), Path("/etc/app"))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            routes("a", a="timeuot = 3"),
            "providers.a: unknown key 'timeuot'; did you mean 'timeout'",
        ),
        (routes("a, wieght = 3"), "member 1: unknown key 'wieght'; did you mean 'weight'"),
        (routes("a", route="max_failovers = 1"), "did you mean 'max_failover'"),
        (routes("a", extra="[owner.x]"), "unknown key 'owner'; did you mean 'owners'"),
        (routes("a").replace('"openai"', '"opnai"'), "unknown kind 'opnai'; did you mean 'openai'"),
        (routes("main1").replace('= "main1"', '= "man1"'), "unknown provider 'man1'; did you mean"),
        (routes("a", kind="video"), "routes.main: kind: Input should be 'image' or 'text'"),
        (routes("a, weight = 0"), "member 1: weight"),
        (routes("a, weight = nan"), "member 1: weight"),
        (routes("a, cost = -1"), "member 1: cost"),
        (routes("a, supports = ['sead']"), "did you mean 'seed'"),
        (routes("a, extra_body = { stream = true }"), "'stream' is set by the orchestrator"),
        (routes("a", route="allow_params = ['model']"), "'model' is set by the orchestrator"),
        (routes("a", route="template = '{promt}'"), "must contain {prompt}"),
        (routes("a", a="timeout = 'soon'"), 'such as "90s"'),
        (routes("a", a="base_url = 'api.example/v1'"), "expected a URL"),
        (routes("a", a="base_url = 'http://localhost:port'"), "providers.a: base_url"),
        (routes("a", a="base_url = 'http://127.0.0.256/v1'"), "Invalid IPv4 address"),
        (routes("a", a="download_hosts = ['cdn']"), "expected HOST:PORT"),
        (routes("a", a="api_key_env = 'A'\napi_key_file = 'b'"), "not both"),
        (routes(), "members: List should have at least 1 item"),
        ("", "no routes are defined"),
        ("[routes", "not valid TOML"),
    ],
)
def test_a_mistake_is_named(text, message):
    with pytest.raises(ConfigError) as refusal:
        parse(text)
    assert message in str(refusal.value)


@pytest.mark.parametrize(
    "line",
    [
        f"api_key = '{SECRET}'",
        f"api_key_env = '{SECRET}'",
        f"api_key_env = '{SECRET.replace('-', '_')}'",
        f"api_key_file = '{SECRET}'",
        f"base_url = 'https://user:{SECRET}@host.example/v1'",
        f"base_url = 'https://host.example/v1?api_key={SECRET}'",
        f"headers = {{ Authorization = 'Bearer {SECRET}' }}",
    ],
)
def test_a_pasted_secret_is_refused_and_not_repeated(line):
    with pytest.raises(ConfigError) as refusal:
        parse(routes("a", a=line))
    assert SECRET[-12:] not in str(refusal.value)


def test_times_costs_and_key_files_are_read():
    provider = "timeout = '90s'\napi_key_file = 'key.txt'"
    config = parse(routes("a, cost = 0.1", a=provider, route="deadline = '2h'\noverflow_after = 0"))
    route = config.routes["main"]
    assert (route.deadline, route.overflow_after, str(route.members[0].cost)) == (7200, 0, "0.1")
    assert config.providers["a"].timeout == 90
    assert config.providers["a"].api_key_file == "/etc/app/key.txt"


def test_a_file_saved_on_windows_reads_the_same(tmp_path):
    text = routes("a", a="base_url = 'http://127.0.0.1:1'")
    (tmp_path / "r.toml").write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    assert read_routes(tmp_path / "r.toml") == parse(text)


def test_apply_reports_changes_and_stores_each_snapshot_once(sandbox, sql):
    assert sandbox.apply(routes("a")) == [
        "- providers.simulated",
        f"+ providers.a: openai at {sandbox.simulator.url}/a/v1",
        "- routes.text",
        "- routes.image",
        "+ routes.main: a/m",
    ]
    assert sandbox.apply(routes("a")) == []
    assert sandbox.apply(routes("a, tier = 2", a="max_concurrency = 3")) == [
        "~ providers.a: max_concurrency unset -> 3",
        "~ routes.main, member a/m: tier 0 -> 2",
    ]
    sandbox.apply(routes("a"))
    assert len(sql("SELECT 1 FROM orchestrator.snapshots WHERE spec ->> 'route' = 'main'")) == 2


def test_a_job_keeps_its_route_but_uses_todays_address(sandbox):
    sandbox.apply(routes("a, model = 'old'", route="template = '{prompt}, as {json}'"))
    job = sandbox.client.enqueue("a {fox} {prompt}")
    sandbox.apply(routes("a, model = 'new'", a="base_url = '{simulator}/moved/v1'"))
    sandbox.drain()
    [call] = sandbox.simulator.provider("moved").calls
    assert (call.fields["model"], call.prompt) == ("old", "a {fox} {prompt}, as {json}")
    assert sandbox.client.get(job.id).prompt == "a {fox} {prompt}"


def test_a_removed_route_refuses_new_jobs_and_finishes_old_ones(sandbox):
    job = sandbox.client.enqueue("a fox", route="text")
    sandbox.apply(routes("simulated"))
    with pytest.raises(InvalidRequest, match="unknown route 'text'; choose from: main"):
        sandbox.client.enqueue("a fox", route="text")
    sandbox.drain(routes=["text"])
    assert sandbox.client.get(job.id).status == "succeeded"


def test_a_job_whose_providers_are_all_removed_fails(sandbox):
    job = sandbox.client.enqueue("a fox", route="text")
    sandbox.apply(routes("a"))
    sandbox.drain()
    assert sandbox.client.get(job.id).error.code == "route_unavailable"


def test_a_retry_runs_on_todays_route(sandbox):
    sandbox.apply(routes("a", route="max_failover = 0"))
    sandbox.simulator.provider("a").always(Reply.error(500))
    failed = run(sandbox)
    sandbox.apply(routes("b"))
    assert story(sandbox.worker().process_one(sandbox.client.retry(failed.id).id)) == [
        ("b", "succeeded")
    ]
