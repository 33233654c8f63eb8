"""Finds the programs that these tests need."""

import os
import shutil
import sys
from pathlib import Path

import pytest


def pgbouncer():
    own = Path(sys.prefix, "pgbouncer", "usr", "sbin")
    return _needed("pgbouncer", shutil.which("pgbouncer") or shutil.which("pgbouncer", path=own))


def wrong_clock(seconds):
    """The environment of a process whose wall clock is that far ahead.

    In it `time.sleep` fails with EINVAL: libfaketime shifts its deadline on the monotonic clock.
    """
    found = next(Path("/usr/lib").glob("*/faketime/libfaketimeMT.so.1"), None)
    return {
        "LD_PRELOAD": str(_needed("faketime", found)),
        "FAKETIME": f"{seconds:+d}",
        "FAKETIME_DONT_FAKE_MONOTONIC": "1",
        "FAKETIME_FORCE_MONOTONIC_FIX": "0",
        "NO_FAKE_STAT": "1",
    }


def tidy_after_wrong_clock(pid):
    """A process that is killed leaves libfaketime's shared memory behind, named by its id."""
    for name in (f"faketime_shm_{pid}", f"sem.faketime_sem_{pid}"):
        Path("/dev/shm", name).unlink(missing_ok=True)


def _needed(target, found):
    if not found:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"`make {target}` installs it")
    return found
