"""The manual's samples run as they are written."""

import re
import subprocess
import sys
from pathlib import Path

import psycopg
import pytest

from orchestrator.client.admin import parse_routes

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
    assert "image" in parse_routes(sample, ROOT).routes


@pytest.mark.parametrize("sample", samples("sql"))
def test_sql_runs(sandbox, sample):
    sandbox.worker().process_one(sandbox.client.enqueue("a fox", route="text").id)
    with psycopg.connect(sandbox.database_url) as connection:
        assert connection.execute(sample).fetchall()


@pytest.mark.parametrize("sample", [s for s in samples("python") if "import" in s.values[0]])
def test_python_runs(sandbox, cli, sample, monkeypatch):
    (cli.cwd / "test_sample.py").write_text(sample)
    for name, value in sandbox.env.items():
        monkeypatch.setenv(name, value)
    cli.worker()
    runner = ["-m", "pytest"] if "def test_" in sample else []
    command = [sys.executable, *runner, "test_sample.py"]
    printed = subprocess.check_output(command, cwd=cli.cwd, text=True)
    assert re.search("file://|A simulated answer|1 passed", printed)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]+)#?([^)]*)\)", page.read_text()):
        headings = re.findall(r"^#+ (.*)", (page.parent / path).read_text(), re.MULTILINE)
        assert anchor in ["", *(heading.lower().replace(" ", "-") for heading in headings)]
