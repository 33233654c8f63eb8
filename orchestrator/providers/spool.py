"""Keeps bytes in memory while there is room, and otherwise in a file that has no name."""

import tempfile
from contextlib import suppress
from typing import IO


class Spool:
    """Where no file can be written it keeps them in memory, since they may be paid for."""

    def __init__(self) -> None:
        self.in_memory = 0
        self._chunks: list[bytes] = []
        self._file: IO[bytes] | None = None
        self._on_disk = 0

    def add(self, chunk: bytes) -> None:
        self._chunks.append(chunk)
        self.in_memory += len(chunk)

    def spill(self) -> None:
        with suppress(OSError):
            self._file = self._file or tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
            self._file.seek(self._on_disk)
            if sum(map(self._file.write, self._chunks)) == self.in_memory:
                self._on_disk += self.in_memory
                self._chunks, self.in_memory = [], 0

    def read(self) -> bytes:
        if not self._file or not self._on_disk:
            return b"".join(self._chunks)
        self._file.seek(0)
        return b"".join([self._file.read(self._on_disk), *self._chunks])

    def close(self) -> None:
        if self._file:
            self._file.close()
