"""Gives freed memory back, in a process that runs for long and is ours alone."""

import ctypes
import gc
import os
import threading

EVERY = 60.0
_M_ARENA_MAX = -8
_libc = ctypes.CDLL(None)
_IS_GLIBC = hasattr(_libc, "gnu_get_libc_version")


def keep_memory_flat() -> None:
    # glibc would make eight heaps for each core, and each would creep up to a peak of its own.
    if _IS_GLIBC and "MALLOC_ARENA_MAX" not in os.environ:
        _libc.mallopt(_M_ARENA_MAX, max(os.cpu_count() or 1, 2))
    threading.Thread(target=_keep_collecting, name="orchestrator-memory", daemon=True).start()


def _keep_collecting() -> None:
    """Under a light load, the collector's own full round may be an hour away."""
    never = threading.Event()
    while not never.wait(EVERY):
        gc.collect()
        if _IS_GLIBC:
            _libc.malloc_trim(0)
