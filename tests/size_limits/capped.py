"""Has the kernel stop a process that reads or decodes much more than a limit allows."""

import os
import resource
import subprocess
from contextlib import contextmanager, suppress
from pathlib import Path

CPU_SECONDS = 20


@contextmanager
def capped(pid, megabytes):
    """Beyond what it has used so far."""
    process = Path(f"/proc/{pid}")
    data = int((process / "status").read_text().split("VmData:")[1].split()[0]) * 1024
    ticks = (process / "stat").read_text().rpartition(")")[2].split()[11:13]
    seconds = sum(map(int, ticks)) // os.sysconf("SC_CLK_TCK")
    _set_limits(process, data + megabytes * 10**6, seconds + CPU_SECONDS)
    try:
        yield
    finally:
        with suppress(ProcessLookupError, FileNotFoundError):
            _set_limits(process, resource.RLIM_INFINITY, resource.RLIM_INFINITY)


def _set_limits(process, data, seconds):
    pid, owner = int(process.name), process.stat()
    for kind, soft in ((resource.RLIMIT_DATA, data), (resource.RLIMIT_CPU, seconds)):
        if owner.st_uid == os.getuid():
            resource.prlimit(pid, kind, (soft, resource.RLIM_INFINITY))
        else:  # Under root, PostgreSQL runs as another user.
            name = "--data" if kind == resource.RLIMIT_DATA else "--cpu"
            command = ["prlimit", f"--pid={pid}", f"{name}={'unlimited' if soft < 0 else soft}:"]
            subprocess.run(command, user=owner.st_uid, group=owner.st_gid, check=True)
