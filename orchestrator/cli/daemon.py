"""What a process that runs for long does first."""

from orchestrator import tracing
from orchestrator.cli.garbage import collect_garbage_seldom
from orchestrator.cli.logs import log_to_stderr
from orchestrator.cli.memory import keep_memory_flat


def set_up_daemon(command: str, log_level: int) -> None:
    log_to_stderr(log_level)
    tracing.export_if_asked(f"orchestrator-{command}")
    collect_garbage_seldom()
    keep_memory_flat()
