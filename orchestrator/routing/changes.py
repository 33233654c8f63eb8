"""The difference between two configurations, for a person to read."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from orchestrator.domain.times import write_span

Sections = Mapping[str, Mapping[str, Mapping[str, Any]]]
_LIMITS = ("max_running", "max_queued", "daily_budget", "retention")
# No file has these keys. They follow from others, whose changes are shown.
_DERIVED = ("fixed_outputs", "fixed_tokens", "count_params", "token_params")


def describe_changes(old: Sections, new: Sections) -> list[str]:
    """One line a change, starting with `+`, `-` or `~`."""
    lines = []
    for section, entries in new.items():
        before = old[section]
        lines += [f"- {section}.{name}" for name in before if name not in entries]
        for name, entry in entries.items():
            if name in before:
                lines += _changed(f"{section}.{name}", before[name], entry)
            else:
                lines.append(f"+ {section}.{name}{_summary(entry)}")
    return lines


def _changed(path: str, old: Mapping[str, Any], new: Mapping[str, Any]) -> Iterator[str]:
    for key in {**new, **old}:
        if key == "members":
            yield from _changed_members(path, old[key], new[key])
        elif key not in _DERIVED:
            yield from _changed_value(path, key, old.get(key), new.get(key))


def _changed_value(path: str, key: str, old: Any, new: Any) -> Iterator[str]:
    if isinstance(old, dict) and isinstance(new, dict):  # A workflow can be very long.
        for inner in {**new, **old}:
            yield from _changed_value(f"{path}: {key}", inner, old.get(inner), new.get(inner))
    elif old != new:
        yield f"~ {path}: {key} {_show(key, old)} -> {_show(key, new)}"


def _changed_members(path: str, old: list[Any], new: list[Any]) -> Iterator[str]:
    if _names(old) != _names(new):
        yield f"~ {path}: members {_names(old)} -> {_names(new)}"
    before = {_names([member]): member for member in old}
    for member in new:
        if (name := _names([member])) in before and member not in old:
            yield from _changed(f"{path}, member {name}", before[name], member)


def _summary(entry: Mapping[str, Any]) -> str:
    # What an owner's entry leaves unset matters too: it lifts the default's limit.
    is_owner = "max_running" in entry
    limits = [key for key in _LIMITS if key in entry and (is_owner or entry[key] is not None)]
    parts = [f"{key} {_show(key, entry[key])}" for key in limits]
    if "members" in entry:
        parts.insert(0, _names(entry["members"]))
    elif "base_url" in entry:
        parts.insert(0, f"{entry['kind']} at {entry['base_url']}")
    elif "url" in entry:
        routes = ", ".join(entry["routes"] or ["every route"])
        parts.insert(0, f"{', '.join(entry['events'])} on {routes} to {entry['url']}")
    return f": {', '.join(parts)}" if parts else ""


def _names(members: list[Any]) -> str:
    return ", ".join(f"{member['provider']}/{member['model']}" for member in members)


def _show(key: str, value: Any) -> str:
    if value is None:
        return "unset"
    is_span = key == "retention" and isinstance(value, int | float)
    return write_span(value) if is_span else json.dumps(value, ensure_ascii=False)
