"""Lets a file without keys be run again after an interrupt or a failure, and buy nothing twice.

Its rows get keys made of their content and of a token. The token stays in the folder of outputs
until every row has succeeded, so that a run after that is a new one.
"""

import hashlib
import json
import secrets
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

from orchestrator.domain.errors import Refused
from orchestrator.domain.request import MAX_IMAGE_BYTES

_BOUGHT = ("prompt", "route", "owner", "params")


class Rerun:
    def __init__(self, file: Path, out: Path) -> None:
        self.path = out / f".{file.name}.unfinished"
        kept = self.path.read_bytes() if self.path.exists() else b""
        self.is_resumed = bool(kept)
        self._token = kept or secrets.token_hex(16).encode()

    def add_keys(self, requests: Iterable[dict[str, Any]]) -> None:
        """Rows may be moved, added and mended between runs. Equal ones are separate jobs."""
        seen: Counter[str] = Counter()
        digest_of = cache(_digest_of)
        for request in requests:
            images = [*request.get("inputs", []), request.get("mask")]
            bought = [*map(request.get, _BOUGHT), [path and digest_of(path) for path in images]]
            text = json.dumps(bought, sort_keys=True)
            name = hashlib.sha256(self._token + text.encode()).hexdigest()[:24]
            seen[name] += 1
            request["key"] = f"row:{name}:{seen[name]}"

    @contextmanager
    def beginning(self) -> Iterator[None]:
        """Kept before the enqueue, whose answer may be lost. A refusal leaves nothing."""
        if not self.is_resumed:
            self.path.write_bytes(self._token)
        try:
            yield
        except Refused:
            if not self.is_resumed:
                self.end()
            raise

    def end(self) -> None:
        self.path.unlink(missing_ok=True)


def _digest_of(image: Path) -> str | None:
    """None for one that the enqueue is about to refuse, and in better words."""
    try:
        if not image.is_file():
            return None
        with image.open("rb") as file:
            return hashlib.sha256(file.read(MAX_IMAGE_BYTES)).hexdigest()
    except (OSError, ValueError):
        return None
