"""Finds the devices of this machine, with no help from torch, and pins a process to one."""

import os
import platform
import shutil
import subprocess
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

from orchestrator.domain.errors import ConfigError

_VISIBLE = "CUDA_VISIBLE_DEVICES"
_DRIVER = Path("/dev/nvidiactl")


class Device(NamedTuple):
    # As a routes file names it: `cpu`, `mps`, or `cuda:N` among the GPUs that the worker sees.
    name: str
    # What makes it the only GPU of a process.
    visible: str = ""

    @property
    def type(self) -> str:
        return self.name.partition(":")[0]

    def environment(self, processes: int) -> dict[str, str]:
        """For one of that many processes."""
        defaults = {}
        if _VISIBLE not in os.environ:
            defaults["CUDA_DEVICE_ORDER"] = "PCI_BUS_ID"  # The numbers that nvidia-smi shows.
        if processes > 1:  # Or each would start a thread on every core.
            defaults["OMP_NUM_THREADS"] = str(max(_cores() // processes, 1))
        return {**defaults, **os.environ, _VISIBLE: self.visible}


def find(names: list[str] | None) -> list[Device]:
    """The devices that an entry names or, where it names none, the best that there are."""
    if names is not None:
        return [device for name in names for device in _named(name)]
    is_apple = platform.system() == "Darwin" and platform.machine() == "arm64"
    return _gpus() or [Device("mps" if is_apple else "cpu")]


def _named(name: str) -> list[Device]:
    if not name.startswith("cuda"):
        return [Device(name)]
    if name != "cuda" and _VISIBLE not in os.environ:
        return [Device(name, name.removeprefix("cuda:"))]
    if found := [gpu for gpu in _gpus() if name in ("cuda", gpu.name)]:
        return found
    limit = f" in {_VISIBLE}={os.environ[_VISIBLE]}" if _VISIBLE in os.environ else ""
    raise ConfigError(f"there is no device {name}{limit}")


def _gpus() -> list[Device]:
    if _VISIBLE in os.environ:
        listed = (each.strip() for each in os.environ[_VISIBLE].split(","))
        # CUDA stops at the first that is not valid, and people write -1 for none.
        ids = list(takewhile(lambda each: each.isdigit() or each[:4] in ("GPU-", "MIG-"), listed))
    else:
        ids = [str(number) for number in range(_count_gpus())]
    return [Device(f"cuda:{number}", visible) for number, visible in enumerate(ids)]


def _count_gpus() -> int:
    program = shutil.which("nvidia-smi")
    if program is None and _DRIVER.exists():
        raise ConfigError(
            "there is an NVIDIA driver, but nvidia-smi is not on the PATH; set devices"
        )
    if program is None:
        return 0
    try:
        done = subprocess.run([program, "-L"], capture_output=True, text=True, timeout=60)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise ConfigError(f"nvidia-smi cannot be run: {error}") from None
    if done.returncode:
        # On the CPU it would crawl, and hold jobs that another machine could run.
        why = " ".join((done.stdout + done.stderr).split())
        raise ConfigError(f'nvidia-smi failed ({why}); for the CPU, set devices = ["cpu"]')
    return sum(line.startswith("GPU ") for line in done.stdout.splitlines())


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
