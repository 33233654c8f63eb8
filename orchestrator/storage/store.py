"""The interface of an object store. Calls block, and may come from many threads at once."""

import secrets
from abc import ABC, abstractmethod
from collections.abc import Iterable
from contextlib import suppress

from orchestrator.domain.errors import InvalidRequest, StorageError


class ObjectMissing(StorageError):
    """The store answered, and has no such object."""


class Store(ABC):
    """Keys are relative to the storage URL. Every failure is a `StorageError`."""

    @abstractmethod
    def put(self, key: str, data: bytes, mime_type: str) -> None:
        """Write the whole object durably, or nothing."""

    @abstractmethod
    def get(self, key: str) -> bytes:
        """Raises `ObjectMissing` if there is none."""

    @abstractmethod
    def delete(self, key: str) -> None:
        """Deleting what is not there succeeds."""

    @abstractmethod
    def delete_folders(self, folders: Iterable[str]) -> int:
        """Delete everything below these keys. Says how many objects that was."""

    @abstractmethod
    def url(self, key: str, expires: int) -> str:
        """A link that works for `expires` seconds at least."""

    def probe(self) -> None:
        """Prove that the store takes writes. What a crash leaves of this, the next one deletes."""
        self.put(f"probes/{secrets.token_hex(8)}", b"probe", "text/plain")
        with suppress(StorageError):
            self.delete_folders(["probes"])


def checked_key(key: str) -> str:
    if "\0" in key or "\\" in key or {"", ".", ".."} & set(key.split("/")):
        raise InvalidRequest(f"{key!r} is not an object key")
    return key
