"""`demo --serve`, as a person starts it."""

import os
import pty
import re
import signal
import socket
import subprocess
import tempfile
from pathlib import Path

import pytest

from tests.support.dashboard import Visitor
from tests.support.processes import COMMAND, until


@pytest.fixture
def temporary():
    """Short enough for a socket's path, and open to the user that PostgreSQL runs as."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder).chmod(0o755)
        yield Path(folder)


def test_it_opens_a_browser_on_live_traffic_and_cleans_up(tmp_path, temporary):
    browser, opened = tmp_path / "browser", tmp_path / "opened"
    browser.write_text(f'#!/bin/sh\necho "$1" > {opened}.part && mv {opened}.part {opened}\n')
    browser.chmod(0o755)
    ours, terminal = pty.openpty()
    env = os.environ | {"BROWSER": str(browser), "TMPDIR": str(temporary)}
    command = [*COMMAND, "demo", "--serve", "--port", "0"]
    demo = subprocess.Popen(command, cwd=tmp_path, env=env, stdout=terminal, stderr=subprocess.PIPE)
    os.close(terminal)
    with os.fdopen(ours) as screen:
        try:
            printed = ""
            while "Ctrl-C" not in printed:
                printed += screen.readline()
            url, key = re.search(r"Dashboard: (\S+)/dashboard/\nAdmin key: (\S+)", printed).groups()
            until(opened.exists)
            link = opened.read_text().strip()
            assert key not in link
            with Visitor(url) as visitor:
                assert "<h1>Overview" in visitor.get(link, follow_redirects=True).text
                assert 'value="text"' in visitor.page("/try")
                until(lambda: len(visitor.listed(status="succeeded")) > 36)
                assert visitor.log_in(key).status_code == 303
            assert list(temporary.iterdir())
        finally:
            demo.send_signal(signal.SIGTERM)
            _, complaints = demo.communicate(timeout=60)
    assert (demo.returncode, complaints) == (0, b"")
    assert not list(temporary.iterdir())


def test_a_port_that_is_taken_is_told_before_the_story(bare_cli):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        done = bare_cli("demo", "--serve", "--port", taken.getsockname()[1], code=2)
    assert "cannot listen" in done.stderr and "jobs while all is well" not in done.stdout
