"""The embedded default, through the real command."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest

from orchestrator.settings import cluster_in
from orchestrator.testing import Simulator
from tests.support.samples import opened


@pytest.fixture
def home(bare_cli, tmp_path):
    """An awkward place: too long for a socket, with quotes, under a private parent."""
    private = tmp_path / "private"
    private.mkdir(mode=0o700)
    home = private / ("a very long folder name " * 6) / 'it\'s "$HOME" {é}'
    bare_cli.env["ORCHESTRATOR_HOME"] = str(home)
    yield home
    for folder in private.rglob("postgres"):
        cluster_in(folder.parent).stop()


def test_a_newcomer_goes_from_nothing_to_an_image(bare_cli, home):
    with Simulator() as simulator:
        provider = simulator.provider("mine")
        provider.api_key = "sk-my-own-key-123456"
        bare_cli.env |= {"OPENAI_API_KEY": provider.api_key, "OPENAI_BASE_URL": provider.base_url}
        bare_cli("init")
        assert provider.api_key not in (bare_cli.cwd / "routes.toml").read_text()
        assert "+ routes.image" in bare_cli("apply", "routes.toml").stdout
        path = bare_cli("generate", "a red fox", "--route", "image").stdout.strip()
    assert opened((bare_cli.cwd / path).read_bytes()).size == (256, 256)
    with psycopg.connect(cluster_in(home).conninfo()) as connection:
        settings = "SELECT current_setting('fsync'), current_setting('listen_addresses')"
        assert connection.execute(settings).fetchone() == ("on", "")
    assert cluster_in(home).socket_folder.stat().st_mode & 0o077 == 0


def test_commands_at_once_share_one_server_that_stops_restarts_and_moves(bare_cli, home):
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda number: bare_cli("init", f"{number}.toml"), range(4)))
        bare_cli("apply", "0.toml")
        assert "Stopped" in bare_cli("stop").stderr
        assert "not running" in bare_cli("stop").stderr
        list(threads.map(lambda _: bare_cli("enqueue", "a fox", "--route", "text"), range(4)))
    cluster_in(home).stop("immediate")  # As a crash leaves it.
    moved = shutil.move(home, home.parent / "moved")
    assert len(bare_cli("list", "--json", ORCHESTRATOR_HOME=str(moved)).stdout.splitlines()) == 4


@pytest.mark.parametrize("command", ["list", "worker", "migrate", "enqueue x", "status", "stop"])
def test_other_commands_create_nothing(bare_cli, command):
    [line] = bare_cli(*command.split(), code=2).stderr.splitlines()
    assert "no embedded" in line
    assert list(bare_cli.cwd.iterdir()) == []


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can enter another user's home")
def test_root_keeps_out_of_another_users_home(bare_cli, home):
    bare_cli("init")
    os.chown(home / "postgres" / "id", 12345, -1)
    assert "belongs to another user" in bare_cli("list", code=2).stderr
