"""A process that answers pickled requests, on a socket whose number is its last argument."""

import os
import pickle
import socket
import subprocess
import sys
from contextlib import suppress
from typing import Any

# What `ask` raises where the process has died, or has not answered in time.
LOST = (OSError, EOFError, pickle.UnpicklingError)


class Helper:
    def __init__(self, *arguments: str, patience: float) -> None:
        ours, theirs = socket.socketpair()
        with ours:
            ours.settimeout(patience)
            self._line = ours.makefile("rwb")
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", *arguments, str(theirs.fileno())],
                pass_fds=[theirs.fileno()],
                env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                start_new_session=True,  # Out of reach of Ctrl-C.
            )

    def ask(self, request: object) -> Any:
        pickle.dump(request, self._line)
        self._line.flush()
        return pickle.load(self._line)

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        with suppress(OSError):
            self._line.close()
