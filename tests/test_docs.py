"""The manual's samples run as they are written."""

import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import httpx
import psycopg
import pytest

from orchestrator.client.admin import parse_routes
from orchestrator.providers.kinds import KINDS
from orchestrator.server.serving import Service
from orchestrator.testing.direct import Direct

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def samples(language):
    pattern = re.compile(rf"^```{language}\n(.*?)^```", re.MULTILINE | re.DOTALL)
    return [
        pytest.param(sample, id=f"{page.stem}-{number}")
        for page in PAGES
        for number, sample in enumerate(pattern.findall(page.read_text()))
    ]


@pytest.mark.parametrize("sample", samples("toml"))
def test_routes_files_are_valid(sample):
    assert parse_routes(sample, ROOT / "tests/kinds/workflows").routes


def test_each_kind_has_an_entry_that_works(simulator, monkeypatch):
    """With its address changed to the simulator's."""
    monkeypatch.chdir(ROOT / "tests/kinds/workflows")
    served = set()
    for sample in (s.values[0] for s in samples("toml") if s.id.startswith("providers")):
        sample = re.sub(r"^(base_url|api_key_env) = .*", "", sample, flags=re.MULTILINE)
        sample = re.sub(r"\[providers\.(\w+)\]", r"\g<0>\nbase_url = '{simulator}/\1/v1'", sample)
        config = simulator.routes(sample)
        for route in config.routes.values():
            for member in (member for member in route.members if not member.requires):
                alone = {"main": route.model_copy(update={"members": [member]})}
                assert Direct(replace(config, routes=alone)).attempt()
                served.add(config.providers[member.provider].kind)
    assert served == set(KINDS) - {"local", "remote"}


@pytest.mark.parametrize("sample", samples("sql"))
def test_sql_runs(sandbox, sample):
    sandbox.worker().process_one(sandbox.client.enqueue("a fox", route="text").id)
    with psycopg.connect(sandbox.database_url) as connection:
        assert connection.execute(sample).fetchall()


# Those of new-kinds.md belong together, and have a module of their own.
@pytest.mark.parametrize(
    "sample",
    [
        s
        for s in samples("python")
        if "import" in s.values[0] and not re.search("kinds|local|http", s.id)
    ],
)
def test_python_runs(sandbox, cli, sample, monkeypatch):
    (cli.cwd / "test_sample.py").write_text(sample)
    for name, value in sandbox.env.items():
        monkeypatch.setenv(name, value)
    if "OpenAI()" in sample:
        monkeypatch.setenv("OPENAI_BASE_URL", f"{cli.serve()[1]}/v1")
        monkeypatch.setenv("OPENAI_API_KEY", sandbox.client.create_key(owner="my-app").secret)
    cli.worker()
    runner = ["-m", "pytest"] if "def test_" in sample else []
    command = [sys.executable, *runner, "test_sample.py"]
    printed = subprocess.check_output(command, cwd=cli.cwd, text=True)
    assert re.search("file://|A simulated answer|1 passed", printed)


def test_the_sample_mount_serves(sandbox, monkeypatch):
    for name, value in sandbox.env.items():
        monkeypatch.setenv(name, value)
    [sample], names = (s.values[0] for s in samples("python") if s.id.startswith("http")), {}
    exec(sample, names)
    headers = {"authorization": f"Bearer {sandbox.client.create_key(admin=True).secret}"}
    with Service(names["app"]).in_background() as url:
        assert httpx.get(f"{url}/generation/v1/models", headers=headers).json()["data"]


def test_the_sample_model_runs(sandbox, cli):
    [sample] = (s.values[0] for s in samples("python") if s.id.startswith("local"))
    (cli.cwd / "mine.py").write_text(sample)
    sandbox.apply("""
        providers.gpu = { kind = "local", model = "mine:Shouter", options = { mark = "?" } }
        routes.main = { kind = "text", members = [{ provider = "gpu" }] }
    """)
    assert cli("generate", "a fox", "--local", "gpu").stdout == "A FOX?\n"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]+)#?([^)]*)\)", page.read_text()):
        headings = re.findall(
            r"^#+ (.*)", (page.parent / path).read_text(errors="replace"), re.MULTILINE
        )
        assert anchor in [
            "",
            *(heading.lower().replace(",", "").replace(" ", "-") for heading in headings),
        ]
