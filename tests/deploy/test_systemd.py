"""deploy/systemd. The units are verified, and their commands run as plain processes."""

import re
import sys

import pytest

from tests.deploy.rehearsal import Daemon, longest_stop
from tests.deploy.tools import DEPLOY, run

PROGRAM = "/opt/orchestrator/bin/orchestrator"
pytestmark = pytest.mark.parametrize(
    "unit", sorted((DEPLOY / "systemd").iterdir()), ids=lambda unit: unit.stem
)


def test_systemd_finds_no_fault(unit, tmp_path):
    # It checks that the program exists, and only warns of a setting that it cannot read.
    copy = tmp_path / unit.name
    copy.write_text(unit.read_text().replace(PROGRAM, sys.executable))
    done = run("systemd-analyze", "verify", copy)
    assert unit.name not in done.stdout + done.stderr


def test_its_command_starts_and_has_time_to_stop(unit, cli):
    settings = dict(re.findall(r"^(\w+)=(.*)", unit.read_text(), re.MULTILINE))
    program, *arguments = settings["ExecStart"].split()
    assert program == PROGRAM and longest_stop(arguments) < int(settings["TimeoutStopSec"])
    Daemon(cli, arguments, {}).wait_for("/healthz")
