"""What a process that runs for long does first."""

import gc
import sys

from orchestrator import tracing
from orchestrator.cli.logs import log_to_stderr


def set_up_daemon(command: str, log_level: int) -> None:
    log_to_stderr(log_level, as_json=not sys.stderr.isatty())
    tracing.export_if_asked(f"orchestrator-{command}")
    # With hundreds of jobs in flight, the default of 700 has the collector walk them all the time.
    gc.freeze()
    gc.set_threshold(10_000, 3, 3)
