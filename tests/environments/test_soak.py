"""The soak's verdict, and what it has found. `make soak` runs the soak itself."""

import subprocess
import sys

import pytest

from benchmarks import soak

IDLE_DAEMON = """
import threading, weakref
from orchestrator.cli import daemon, memory

class Cycle:
    pass

memory.EVERY = 0.1
daemon.set_up_daemon("worker", 20)
cycle, freed = Cycle(), threading.Event()
cycle.itself = cycle
weakref.finalize(cycle, freed.set)
del cycle
assert freed.wait(30)
"""


def series(growing=None):
    """Each wobbles by a hundredth, and the one named doubles."""
    return {
        row.series: [
            (n / 100, 50 + n % 2 / 2 + n / 2 * (row.series == growing)) for n in range(100)
        ]
        for row in soak.ROWS
    }


@pytest.mark.parametrize(
    "name", ["worker: resident MB", "server: descriptors", "claim: buffers touched"]
)
def test_it_names_what_has_grown_and_nothing_else(name):
    assert soak.report(series(), 20) == []
    assert soak.report(series(name), 20) == [name]


def test_a_process_with_little_to_do_still_frees_its_garbage():
    subprocess.run([sys.executable, "-c", IDLE_DAEMON], check=True)
