"""Turns what people type, in a flag or in a cell, into the fields of a request."""

import json
import re
from collections.abc import Collection, Iterable
from difflib import get_close_matches
from functools import lru_cache
from pathlib import Path
from typing import Any

from orchestrator.cli.times import read_moment
from orchestrator.domain.errors import InvalidRequest
from orchestrator.domain.request import PORTABLE_PARAMS

COLUMNS = (
    *("prompt", "route", "owner", "key", "priority", "input", "mask", "param", "metadata"),
    "start_at",
    *PORTABLE_PARAMS,
)
REPEATABLE = ("input", "param")
# Those that a near spelling is taken to mean. A `story` is a note.
_MISSPELT = [name for name in COLUMNS if name != "history"]
_SETTING_WORDS = {
    *("aspect", "count", "height", "image", "images", "key", "mask", "model", "negative"),
    *("quality", "ratio", "resolution", "seed", "size", "steps", "style", "tokens", "width"),
}
_PREFIXED = re.compile(r"(param|metadata)s?[ .:_]+(.+)", re.IGNORECASE)


@lru_cache(maxsize=1024)
def column_name(heading: str) -> str:
    """The one spelling of a heading: `Negative Prompt` and `--negative-prompt` are the same."""
    heading = heading.strip().lstrip("-").rstrip(":* ")
    if prefixed := _PREFIXED.fullmatch(heading):
        group, name = prefixed[1].lower(), prefixed[2]
        return f"{group}.{name.lower() if group == 'param' else name}"
    name = re.sub(r"[\s-]+", "_", heading.lower())
    return re.sub(r"^(input|param|prompt)s$|^(input)_?\d+$", r"\1\2", name)


def is_known(name: str) -> bool:
    return name in COLUMNS or name.startswith(("param.", "metadata."))


def check_is_a_note(name: str, allowed_params: Collection[str]) -> None:
    """Refuse an unknown column that may have been meant to change what is bought."""
    if name in map(str.lower, allowed_params):
        advice = f"name it param.{name} to send it"
    elif nearest := get_close_matches(name, [*_MISSPELT, *allowed_params], n=1, cutoff=0.75):
        advice = f"did you mean {nearest[0]!r}? Correct it"
    elif _SETTING_WORDS.intersection(name.split("_")):
        advice = f"use one of {', '.join(COLUMNS)}"
    else:
        return
    raise InvalidRequest(f"unknown column {name!r}; {advice}, or name it metadata.{name}")


def to_request(cells: Iterable[tuple[str, Any]], folder: Path) -> dict[str, Any]:
    """Empty cells are left out. Paths are relative to `folder`."""
    request: dict[str, Any] = {}
    for name, cell in cells:
        for value in cell if name in REPEATABLE and isinstance(cell, list) else [cell]:
            value = value.strip() if isinstance(value, str) else value
            if value is not None and value != "":
                _set(request, name, value, folder)
    return request


def with_defaults(request: dict[str, Any], defaults: dict[str, Any]) -> dict[str, Any]:
    merged = defaults | request
    if "params" in defaults:
        merged["params"] = defaults["params"] | request.get("params", {})
    return merged


def _set(request: dict[str, Any], name: str, value: Any, folder: Path) -> None:
    group, _, member = name.partition(".")
    if name == "input":
        request.setdefault("inputs", []).append(folder / str(value))
    elif name == "mask":
        request["mask"] = folder / str(value)
    elif name == "start_at":
        request[name] = read_moment(name, str(value))
    elif name in PORTABLE_PARAMS:
        request.setdefault("params", {})[name] = _param(name, value)
    elif group == "param":
        request.setdefault("params", {}).update(_params(member, value))
    elif group == "metadata":
        request.setdefault("metadata", {}).update({member: value} if member else _object(value))
    else:
        request[name] = value.lower() if name == "priority" and isinstance(value, str) else value


def _params(name: str, value: Any) -> dict[str, Any]:
    if name:
        return {name: _param(name, value)}
    if isinstance(value, dict):
        return value
    name, equals, text = str(value).partition("=")
    if not equals or not name.strip():
        raise InvalidRequest(f"a param must be NAME=VALUE, not {value!r}")
    return {name.strip(): _param(name.strip(), text.strip())}


def _param(name: str, value: Any) -> Any:
    if not isinstance(value, str) or name in ("negative_prompt", "system"):
        return value
    if name == "size":
        return re.sub(r"\s*[xX×*]\s*", "x", value)  # noqa: RUF001
    if name in ("n", "seed", "max_tokens"):
        return _whole_number(name, value)
    if name == "temperature" and re.fullmatch(r"\d*[.,]?\d+", value):
        return float(value.replace(",", "."))  # It is never in the thousands.
    if value in ("TRUE", "FALSE", "True", "False"):
        return value.lower() == "true"
    try:
        return json.loads(value, parse_constant=str)
    except (ValueError, RecursionError):
        return value


def _whole_number(name: str, text: str) -> int:
    # With three digits after it, a separator groups thousands; with fewer zeros, it is decimal.
    if re.fullmatch(r"\d{1,30}([.,]00?)?", text):
        return int(re.split("[.,]", text)[0])
    if re.fullmatch(
        r"[1-9]\d{0,2}([,\s'\u2019])\d{3}(\1\d{3}){0,8}|[1-9]\d{0,2}(\.\d{3}){2,8}", text
    ):
        return int(re.sub(r"\D", "", text))
    raise InvalidRequest(f"{name} must be a whole number in plain digits, not {text[:40]!r}")


def _object(value: Any) -> dict[str, Any]:
    try:
        parsed = json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        parsed = None
    if not isinstance(parsed, dict):
        raise InvalidRequest("metadata must be a JSON object; for text, use metadata.NAME")
    return parsed
