"""A store in a directory."""

import os
import secrets
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from orchestrator.domain.errors import StorageError
from orchestrator.storage.store import ObjectMissing, Store, checked_key


class DirectoryStore(Store):
    def __init__(self, root: Path) -> None:
        self._root = root

    def put(self, key: str, data: bytes, mime_type: str) -> None:
        with self._path(key) as path:
            _make_folder(path.parent)
            partial = path.with_name(f".{secrets.token_hex(8)}.partial")
            try:
                with partial.open("wb") as file:
                    file.write(data)
                    file.flush()
                    os.fsync(file.fileno())
                partial.replace(path)
            except OSError:
                partial.unlink(missing_ok=True)
                raise
            _sync(path.parent)

    def get(self, key: str) -> bytes:
        with self._path(key) as path:
            try:
                return path.read_bytes()
            except FileNotFoundError:
                raise ObjectMissing(f"{self._root} has no object {key}") from None

    def delete(self, key: str) -> None:
        with self._path(key) as path:
            path.unlink(missing_ok=True)
            if path.parent != self._root:
                with suppress(OSError):  # It still holds something.
                    path.parent.rmdir()

    def delete_folders(self, folders: Iterable[str]) -> int:
        deleted = 0
        for folder in folders:
            with self._path(folder) as path:
                deleted += _empty(path)
        return deleted

    def url(self, key: str, expires: int) -> str:
        with self._path(key) as path:
            return path.as_uri()

    def probe(self) -> None:
        """With a file that has no name, since another probe could delete a folder under it."""
        with self._path("probe") as path:
            _make_folder(path.parent)
            with tempfile.TemporaryFile(dir=path.parent, buffering=0) as file:
                file.write(b"probe")
                os.fsync(file.fileno())

    @contextmanager
    def _path(self, key: str) -> Iterator[Path]:
        try:
            yield self._root / checked_key(key)
        except OSError as error:
            raise StorageError(f"the store at {self._root}: {error}") from error


def _empty(folder: Path) -> int:
    """Another process may be deleting here too, or still writing."""
    deleted = 0
    with suppress(FileNotFoundError):
        for path in list(folder.iterdir()):
            if path.is_dir() and not path.is_symlink():
                deleted += _empty(path)
            else:
                path.unlink(missing_ok=True)
                deleted += 1
    with suppress(OSError):
        folder.rmdir()
    return deleted


def _make_folder(folder: Path) -> None:
    if not folder.is_dir():
        _make_folder(folder.parent)
        folder.mkdir(exist_ok=True)
        _sync(folder.parent)


def _sync(folder: Path) -> None:
    """A new name survives a power cut only once its folder is synced."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
