"""Keeps libvips usable after a fork.

Once it has run in a process, it waits for ever in that one's forks, for threads that they lack, and
it cannot be started anew. So those leave their images to helper processes.
"""

import os
import pickle
import signal
import socket
import sys
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Any, ParamSpec, TypeVar

from orchestrator.domain.errors import StorageError
from orchestrator.domain.per_process import PerProcess
from orchestrator.helpers.process import LOST, Helper

P = ParamSpec("P")
T = TypeVar("T")
PATIENCE = 300.0
# The package may have been found by a path that a new process lacks.
_PROGRAM = f"import sys; sys.path.insert(0, sys.argv[1]); import {__name__} as it; it.serve()"

_first_ran_in: int | None = None
_idle: PerProcess[list[Helper]] = PerProcess(list)


def safe_after_fork(function: Callable[P, T]) -> Callable[P, T]:
    """For a module's function that computes pixels. Its arguments and result must pickle."""

    @wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        global _first_ran_in
        _first_ran_in = _first_ran_in or os.getpid()
        if _first_ran_in == os.getpid():
            return function(*args, **kwargs)
        result: T
        result, error = _ask((call, args, kwargs))
        if error:
            raise error
        return result

    return call


def serve() -> None:
    """The helper's side. It ends when the process that started it does."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # One that is stopping may still have requests.
    line = socket.socket(fileno=int(sys.argv[-1]))
    requests = line.makefile("rb")
    while True:
        function, args, kwargs = pickle.load(requests)
        answer: tuple[object, Exception | None]
        try:
            answer = function(*args, **kwargs), None
        except Exception as error:
            answer = None, error
        line.sendall(pickle.dumps(answer))


def _ask(request: object) -> Any:
    try:
        helper = _idle.get().pop()
    except IndexError:
        helper = Helper("-c", _PROGRAM, str(Path(__file__).parents[2]), patience=PATIENCE)
    try:
        answer = helper.ask(request)
    except BaseException as error:
        helper.close()
        if isinstance(error, LOST):
            raise StorageError("the process that handles images has ended") from error
        raise
    _idle.get().append(helper)
    return answer
