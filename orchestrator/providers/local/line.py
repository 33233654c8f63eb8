"""A model process's line to its worker. Threads do the waiting, so that the device never does."""

import os
import pickle
import queue
import socket
import threading
from contextlib import suppress
from functools import partial
from typing import Any

from orchestrator.providers import media
from orchestrator.providers.local import pictures, wire
from orchestrator.providers.local.model import ModelRequest, Report

# An exception stands for a request whose images cannot be opened.
Opened = list[ModelRequest | Exception]


class Line:
    def __init__(self, stream: socket.socket, tickets: socket.socket) -> None:
        self._stream = stream
        self._incoming = stream.makefile("rb")
        self._tickets = tickets
        self._outgoing: queue.Queue[object] = queue.Queue()
        self._batches: dict[int, dict[int, ModelRequest | Exception]] = {}
        self._running = 0
        self._sending = threading.Lock()
        self._arrived = threading.Condition()
        self.load: wire.Load = self._receive()[0]
        self._writer = threading.Thread(target=self._write, daemon=True)
        self._writer.start()
        threading.Thread(target=self._read, daemon=True).start()

    def next_batch(self) -> Opened | None:
        """None when it is time to exit."""
        with self._arrived:
            self._batches.pop(self._running, None)
        (number,) = wire.NUMBER.unpack(self._tickets.recv(wire.NUMBER.size))
        if not number:
            return None
        with self._arrived:
            self._running = number
            self._arrived.wait_for(lambda: number in self._batches)
            return list(self._batches[number].values())

    def send(self, message: object) -> None:
        self._outgoing.put(message)

    def send_now(self, message: object) -> None:
        """For what is small. It is then not lost if the next batch kills the process."""
        if self._outgoing.unfinished_tasks:
            self.send(message)
        else:
            self._send_all([message])

    def close(self) -> None:
        self._outgoing.put(None)
        self._writer.join()

    def _write(self) -> None:
        while self._write_what_waits():
            pass

    def _write_what_waits(self) -> bool:
        messages = [self._outgoing.get()]
        messages += [self._outgoing.get() for _ in range(self._outgoing.qsize())]
        self._send_all(messages)
        for _ in messages:
            self._outgoing.task_done()
        return None not in messages

    def _send_all(self, messages: list[object]) -> None:
        frame = b"".join(wire.frame(messages))
        # Without the worker, this process is about to be killed.
        with self._sending, suppress(OSError):
            self._stream.sendall(frame)

    def _read(self) -> None:
        try:
            while True:
                for message in self._receive():
                    self._hear(message)
        finally:
            os._exit(1)  # Without this thread, the process could only wait for ever.

    def _receive(self) -> Any:
        (length,) = wire.NUMBER.unpack(self._incoming.read(wire.NUMBER.size))
        return pickle.loads(self._incoming.read(length))

    def _hear(self, message: wire.Batch | wire.Recalled | wire.Cancelled) -> None:
        if isinstance(message, wire.Batch):
            opened = {request.id: self._open(request) for request in message.requests}
        with self._arrived:
            match message:
                case wire.Batch(number):
                    self._batches[number] = opened
                    self._arrived.notify()
                case wire.Recalled(number):
                    del self._batches[number]
                case wire.Cancelled(request_id):
                    for batch in self._batches.values():
                        if isinstance(request := batch.get(request_id), ModelRequest):
                            request.cancelled = True

    def _open(self, request: wire.Request) -> ModelRequest | Exception:
        try:
            inputs = list(map(pictures.open_input, request.inputs))
            mask = media.open_mask(request.mask) if request.mask else None
        except Exception as error:
            return ValueError(f"an input cannot be decoded: {error}")
        report = partial(self._report, request.id)
        return ModelRequest(
            request.prompt, request.params, inputs, mask, request.seed, request.model, False, report
        )

    def _report(self, request_id: int, what: Report, value: Any) -> None:
        self.send(wire.Reported(request_id, what, value))
