"""Each limit is refused by name, in a process whose memory and CPU time are capped.

Every input is far past its limit, so whatever reads or decodes it before refusing meets the cap.
"""

import os
import sys

import pytest

from orchestrator.testing import Sandbox
from tests.size_limits import oversized
from tests.support.processes import Commands

collect_ignore_glob = [] if sys.platform == "linux" else ["test_*"]  # Only it has prlimit.


@pytest.fixture(scope="module")
def sandbox(orchestrator_databases, tmp_path_factory):
    """A refusal leaves nothing behind, so a module's tests share one."""
    store = str(tmp_path_factory.mktemp("objects"))
    with orchestrator_databases.fresh() as url, Sandbox(url, store) as sandbox:
        yield sandbox


@pytest.fixture(scope="module")
def commands(sandbox, tmp_path_factory):
    """In a folder that has the oversized files."""
    with Commands(tmp_path_factory.mktemp("cwd")) as commands:
        # These processes start before a test's environment is cleaned.
        commands.env |= {name: "" for name in os.environ if name.upper().endswith("_PROXY")}
        commands.env |= sandbox.env
        oversized.write_files(commands.cwd)
        yield commands
