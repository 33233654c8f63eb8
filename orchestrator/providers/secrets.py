"""Reads API keys, and keeps them out of everything that is stored or logged."""

import hashlib
import os
import re
from collections.abc import Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any
from urllib.parse import quote

NO_KEY = "none"
# Shorter keys are placeholders such as "ollama", and those are words that a text may contain.
_SHORTEST_REAL_KEY = 12


class MissingKey(Exception):
    """This machine cannot call the provider. The message says why."""


def read_key(config: Mapping[str, Any]) -> str | None:
    """The key that a provider's entry names, or None where it needs none."""
    if source := config["api_key_env"]:
        key = os.environ.get(source, "").strip()
    elif source := config["api_key_file"]:
        try:
            key = Path(source).expanduser().read_text("utf-8-sig", "replace").strip()
        except (OSError, RuntimeError) as error:  # The second, for `~` and an unknown user.
            raise MissingKey(
                f"{source} cannot be read: {getattr(error, 'strerror', error)}"
            ) from None
    else:
        return None
    if not key:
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


def redact(text: str, key: str | None, *, is_output: bool = False) -> str:
    if key is None or len(key) < (_SHORTEST_REAL_KEY if is_output else 4):
        return text
    for spelling in {key, quote(key, safe=""), key.replace("/", r"\/")}:
        text = text.replace(spelling, "[redacted]")
    return text
