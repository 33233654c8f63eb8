"""The worker's handle on one model process."""

import asyncio
import os
import pickle
import signal
import socket
import subprocess
import sys
from collections.abc import AsyncIterator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from typing import Any

from orchestrator.providers.local import wire

# Its input ends when the worker dies. It then kills its process group: the model's process,
# however stuck that is, and any that the model has started.
_GUARD = """\
import os, signal
for name in "SIGTERM", "SIGINT", "SIGHUP": signal.signal(getattr(signal, name), signal.SIG_IGN)
os.read(0, 1)
os.killpg(0, signal.SIGKILL)"""
_CHILD = "orchestrator.providers.local.child"
_STDERR = 2


class ModelProcess:
    def __init__(self, title: str, environment: dict[str, str]) -> None:
        """`title` is only for `ps`. Not multiprocessing, which would run a user's script again."""
        with ExitStack() as ours, ExitStack() as theirs:
            self._socket, stream = socket.socketpair()
            self._tickets_in, self._tickets_out = socket.socketpair()
            theirs.enter_context(stream)
            for end in (self._socket, self._tickets_in, self._tickets_out):
                ours.enter_context(end)
            guard = [sys.executable, "-I", "-S", "-c", _GUARD]
            self._guard = subprocess.Popen(guard, stdin=subprocess.PIPE, process_group=0)
            ours.enter_context(self._guard)
            shared = stream.fileno(), self._tickets_out.fileno()
            self._child = subprocess.Popen(
                [sys.executable, "-Pu", "-Xfaulthandler", "-m", _CHILD, *map(str, shared), title],
                env=environment | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
                stdin=subprocess.DEVNULL,
                stdout=_STDERR,  # A command's own output is data.
                pass_fds=shared,
                process_group=self._guard.pid,
            )
            self._resources = ours.pop_all()
        self.pid = self._child.pid
        self._writer: asyncio.StreamWriter | None = None
        waiting = ThreadPoolExecutor(1, "orchestrator-model")
        self._exited = asyncio.get_running_loop().run_in_executor(waiting, self._child.wait)
        waiting.shutdown(wait=False)
        self._exited.add_done_callback(lambda _: self._after_exit())

    async def messages(self, load: wire.Load) -> AsyncIterator[Any]:
        """Load the model, and yield what the process says until it ends."""
        reader, self._writer = await asyncio.open_unix_connection(sock=self._socket, limit=2**22)
        self.send(load)
        with suppress(asyncio.IncompleteReadError, ConnectionError):
            while True:
                (length,) = wire.NUMBER.unpack(await reader.readexactly(wire.NUMBER.size))
                for message in pickle.loads(await reader.readexactly(length)):
                    if message is None:
                        return
                    yield message

    def send(self, message: object) -> None:
        if self._writer and not self._writer.is_closing():
            self._writer.writelines(wire.frame([message]))

    def offer(self, batch: wire.Batch) -> None:
        self.send(batch)
        self._tickets_in.send(wire.NUMBER.pack(batch.number))

    def recall(self) -> Iterator[int]:
        """Take back the batches that have not started, and give their numbers."""
        with suppress(BlockingIOError):
            while ticket := self._tickets_out.recv(wire.NUMBER.size, socket.MSG_DONTWAIT):
                (number,) = wire.NUMBER.unpack(ticket)
                self.send(wire.Recalled(number))
                yield number

    def ask_to_exit(self) -> None:
        """After the batches that it has. No batch has the number 0."""
        self._tickets_in.send(wire.NUMBER.pack(0))

    def kill(self) -> None:
        if self._guard.returncode is None:  # Until it is waited for, its id cannot be another's.
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._guard.pid, signal.SIGKILL)
        self._child.kill()  # It may have left the group.

    async def end(self, patience: float) -> int:
        """Give it that long to exit by itself. Returns its exit code, once its memory is free."""
        try:
            await asyncio.wait([self._exited], timeout=patience)
            self.kill()
            return await asyncio.shield(self._exited)
        finally:
            self.kill()
            if self._writer:
                self._writer.transport.abort()
            self._resources.close()

    def _after_exit(self) -> None:
        """A process that the model has forked may hold the socket open."""
        self.kill()
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RD)


def describe_exit(code: int) -> str:
    if code >= 0:
        return f"the model's process exited with code {code}"
    hint = ", perhaps for lack of memory" if code == -signal.SIGKILL else ""
    return f"the model's process died of signal {-code} ({signal.strsignal(-code)}){hint}"
