"""Structured logs on stderr: readable lines for a terminal, and JSON for anything else."""

import json
import logging
import sys
from datetime import UTC, datetime

from orchestrator.cli.output import printable

_STANDARD = {*vars(logging.makeLogRecord({})), "message", "asctime"}
_encode = json.JSONEncoder(default=str).encode


class _Formatter(logging.Formatter):
    def __init__(self, as_json: bool) -> None:
        super().__init__()
        self._as_json = as_json

    def format(self, record: logging.LogRecord) -> str:
        moment = datetime.fromtimestamp(record.created, UTC)
        fields = {name: value for name, value in vars(record).items() if name not in _STANDARD}
        if record.exc_info:
            fields["traceback"] = self.formatException(record.exc_info)
        level, event = record.levelname.lower(), record.getMessage()
        if self._as_json:
            time = moment.isoformat(timespec="milliseconds")
            return _encode({"time": time, "level": level, "event": event, **fields})
        pairs = " ".join(f"{name}={value}" for name, value in fields.items() if value is not None)
        return printable(f"{moment.astimezone():%H:%M:%S} {level:7} {event}  {pairs}")


def log_to_stderr(level: int, *, plain: bool = False) -> None:
    """As JSON, unless a person is reading."""
    # No line shows these, and a worker writes one for each job. The logging HOWTO names them.
    logging.logThreads = logging.logProcesses = logging.logMultiprocessing = False
    logging._srcfile = None
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(_Formatter(as_json=not (plain or sys.stderr.isatty())))
    logging.basicConfig(handlers=[handler], level=max(level, logging.WARNING))
    logging.getLogger("orchestrator").setLevel(level)
    logging.getLogger("pyvips").setLevel(logging.ERROR)  # A damaged image is reported on its job.
