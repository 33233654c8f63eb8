"""The product as it is installed, outside the checkout."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from orchestrator.db.binaries import find_binaries

ROOT = Path(__file__).parents[1]
# Read before each test's environment is cleaned, since pip may need them.
ORIGINAL_PROXIES = {k: v for k, v in os.environ.items() if k.upper().endswith("_PROXY")}


def run(*command, cwd):
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def wheel(folder):
    run(sys.executable, "-m", "build", "--outdir", folder, cwd=ROOT)  # By way of the sdist.
    return next(folder.glob("*.whl"))


def repository(folder):
    if not (ROOT / ".git").exists():
        pytest.skip("this is not a git checkout")
    return f"git+{ROOT.as_uri()}"


@pytest.mark.timeout(900)
@pytest.mark.parametrize("source", [wheel, repository])
def test_an_installed_copy_runs_the_demo(tmp_path, source, monkeypatch):
    for name, value in ORIGINAL_PROXIES.items():
        monkeypatch.setenv(name, value)
    run(sys.executable, "-m", "venv", "--without-pip", "venv", cwd=tmp_path)
    pip = (sys.executable, "-m", "pip", "--python", tmp_path / "venv/bin/python")
    pins = ("--constraint", ROOT / "constraints.txt")
    run(*pip, "install", "--no-compile", *pins, source(tmp_path), cwd=tmp_path)
    for name in ORIGINAL_PROXIES:
        monkeypatch.delenv(name)
    monkeypatch.setenv("PATH", f"{find_binaries()}{os.pathsep}{os.environ['PATH']}")

    story = run(tmp_path / "venv/bin/orchestrator", "demo", cwd=tmp_path)

    for words in ("simulated", "primary failed -> backup succeeded", "its breaker is open"):
        assert words in story
    assert len(list((tmp_path / "orchestrator-demo").glob("*.png"))) == 36 + 1
    assert not (tmp_path / ".orchestrator").exists()


def test_importing_and_asking_for_help_load_nothing_heavy():
    code = "import sys, orchestrator.cli.main; print(*sys.modules)"
    loaded = set(run(sys.executable, "-c", code, cwd=ROOT).split())
    assert "typer" in loaded
    assert not loaded & {"aiohttp", "boto3", "psycopg", "pydantic", "pyvips", "sqlalchemy"}
