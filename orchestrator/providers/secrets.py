"""Reads API keys, and keeps them out of everything that is stored or logged."""

import hashlib
import json
import os
import re
from base64 import b64encode
from collections.abc import Iterable, Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any
from urllib.parse import quote

NO_KEY = "none"
# Shorter keys are placeholders such as "ollama", and those are words that a text may contain.
_SHORTEST_REAL_KEY = 12
_LONGEST_KEY = 100_000
_SECRET_NAME = re.compile(r"TOKEN|KEY|SECRET|PASSW|CREDENTIAL", re.IGNORECASE)
_URL_PASSWORD = re.compile(r"://[^/:@\s]*:([^/@\s]+)@")
_MAX_LINE = 700
_MAX_FIGURES = 16_000
_encode = json.JSONEncoder(allow_nan=False, ensure_ascii=False).encode


class MissingKey(Exception):
    """This machine cannot call the provider. The message says why."""


def read_key(config: Mapping[str, Any]) -> str | None:
    """The key that a provider's entry names, or None where it needs none."""
    if source := config["api_key_env"]:
        key = os.environ.get(source, "")
    elif source := config["api_key_file"]:
        try:
            with Path(source).expanduser().open(encoding="utf-8-sig", errors="replace") as file:
                key = file.read(_LONGEST_KEY + 1)
        except (OSError, RuntimeError) as error:  # The second, for `~` and an unknown user.
            raise MissingKey(
                f"{source} cannot be read: {getattr(error, 'strerror', error)}"
            ) from None
    else:
        return None
    if len(key) > _LONGEST_KEY:
        raise MissingKey(f"{source} is too large to be a key")
    if not (key := key.strip()):
        raise MissingKey(f"{source} is not set, or is empty")
    if not re.fullmatch(r"[ -~]+", key):
        raise MissingKey(f"{source} holds characters that cannot be sent in an HTTP header")
    return key


@lru_cache(maxsize=256)
def key_id(provider: str, key: str | None) -> str:
    """Tells one key from another. Salted, slow and only 32 bits long, so it gives no key away."""
    if key is None:
        return NO_KEY
    return hashlib.pbkdf2_hmac("sha256", key.encode(), provider.encode(), 20_000, dklen=4).hex()


class Scrubber:
    """Makes what a provider said fit to store: without the key, or what PostgreSQL refuses."""

    def __init__(self, key: str | None) -> None:
        self._secrets: set[str] = set()
        self.add(key)

    def add(self, key: str | None) -> None:
        """Earlier keys are kept, since a job may outlast the key that submitted it."""
        # Of `user:password`, the second part is secret by itself.
        self._secrets |= {key, key.partition(":")[2]} if key else set()
        self._in_errors = _spellings(s for s in self._secrets if len(s) >= 4)
        self._in_outputs = _spellings(s for s in self._secrets if len(s) >= _SHORTEST_REAL_KEY)

    def output(self, text: str) -> str:
        return _without(self._in_outputs, text)

    def error(self, text: str) -> str:
        return _without(self._in_errors, text)

    def one_line(self, text: str) -> str:
        # Redacted before it is cut, or the cut could leave a part of the key.
        line = " ".join(self.error(text).split())
        return line if len(line) <= _MAX_LINE else line[: _MAX_LINE - 1] + "…"

    def split_stream(self, text: str) -> tuple[str, str]:
        """What of an unfinished text may be shown, and its end, which may begin a key or a pair."""
        half_a_pair = text[-1] if "\ud800" <= text[-1:] <= "\udbff" else ""
        text = self.output(text.removesuffix(half_a_pair))
        longest = len(self._in_outputs[0]) if self._in_outputs else 0
        for start in range(max(len(text) - longest, 0), len(text)):
            if any(spelling.startswith(text[start:]) for spelling in self._in_outputs):
                return text[:start], text[start:] + half_a_pair
        return text, half_a_pair

    def figures(self, usage: dict[str, Any] | None) -> dict[str, Any] | None:
        """The provider's own figures, unless they hold anything that could not be stored."""
        try:
            text = _encode(usage)
        except (TypeError, ValueError, RecursionError):
            return None
        nesting = text.count("{") + text.count("[")
        odd = len(text) > _MAX_FIGURES or nesting > 128 or "\\u0000" in text
        return None if odd or self.output(text) != text else usage


def of_environment() -> Scrubber:
    """For a local model, which has all of its worker's variables and may quote any of them."""
    scrubber = Scrubber(None)
    for name, value in os.environ.items():
        is_key = _SECRET_NAME.search(name) and len(value) >= _SHORTEST_REAL_KEY
        if is_key and not value.startswith("/"):
            scrubber.add(value)
        elif password := _URL_PASSWORD.search(value):
            scrubber.add(password[1])
    return scrubber


def _spellings(secrets: Iterable[str]) -> list[str]:
    """The longest first, so that none is left half replaced."""
    found = set()
    for secret in secrets:
        encoded = b64encode(secret.encode()).decode()
        found |= {secret, quote(secret, safe=""), secret.replace("/", r"\/"), encoded}
    return sorted(found, key=len, reverse=True)


def _without(spellings: list[str], text: str) -> str:
    text = text.replace("\0", "")
    if not text.isascii():
        # A stream may send the halves of a surrogate pair apart. A half alone cannot be stored.
        text = text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    for spelling in spellings:
        text = text.replace(spelling, "[redacted]")
    return text
