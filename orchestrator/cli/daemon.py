"""What a process that runs for long does first."""

import ctypes
import gc
import sys
import threading

from orchestrator import tracing
from orchestrator.cli.garbage import collect_garbage_seldom
from orchestrator.cli.logs import log_to_stderr

RETURN_MEMORY_EVERY = 60.0


def set_up_daemon(command: str, log_level: int) -> None:
    log_to_stderr(log_level, as_json=not sys.stderr.isatty())
    tracing.export_if_asked(f"orchestrator-{command}")
    collect_garbage_seldom()
    threading.Thread(target=_keep_returning_memory, name="orchestrator-memory", daemon=True).start()


def _keep_returning_memory() -> None:
    """Under a light load the collector may not come by for an hour, and glibc keeps what each
    thread has freed. Memory would creep up to the sum of all their peaks."""
    trim = getattr(ctypes.CDLL(None), "malloc_trim", lambda pad: 0)
    never = threading.Event()
    while not never.wait(RETURN_MEMORY_EVERY):
        gc.collect()
        trim(0)
