"""Turns the text of a routes file into what the database stores."""

import re
import tomllib
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from pydantic import Field, ValidationError

from orchestrator.domain.errors import ConfigError, unknown_name
from orchestrator.domain.generation import MediaKind
from orchestrator.domain.request import MAX_OWNER_LENGTH
from orchestrator.routing.abilities import Abilities
from orchestrator.routing.entries import (
    Entry,
    MemberEntry,
    OwnerEntry,
    ProviderEntry,
    RouteEntry,
    WebhookEntry,
)
from orchestrator.routing.members import to_member, unclaimed_params
from orchestrator.routing.snapshot import Member, Snapshot

E = TypeVar("E", bound=Entry)
Kinds = Mapping[str, tuple[type[ProviderEntry], type[MemberEntry]]]


@dataclass(frozen=True)
class Config:
    providers: dict[str, ProviderEntry]
    routes: dict[str, Snapshot]
    owners: dict[str, OwnerEntry]
    webhooks: dict[str, WebhookEntry]

    def as_json(self) -> dict[str, dict[str, Any]]:
        return {
            section: {name: entry.model_dump(mode="json") for name, entry in entries.items()}
            for section, entries in vars(self).items()
        }


class _File(Entry):
    providers: dict[str, dict[str, Any]] = Field(default={})
    routes: dict[str, dict[str, Any]] = Field(default={})
    owners: dict[str, dict[str, Any]] = Field(default={})
    webhooks: dict[str, dict[str, Any]] = Field(default={})


def parse(text: str, kinds: Kinds, folder: Path) -> Config:
    """`folder` is where the files that members name are looked for."""
    try:
        document = tomllib.loads(text)
        if _holds_nul(document):
            raise ConfigError("a text holds a NUL character, which cannot be stored")
    except ValueError as error:  # A number of thousands of digits raises a plain one.
        raise ConfigError(f"not valid TOML: {error}") from None
    except RecursionError:
        raise ConfigError("its tables or lists are nested too deeply") from None
    file = _read(_File, document, "top level")
    if not file.routes:
        # Applying it would remove every provider, and fail every queued job.
        raise ConfigError("no routes are defined: add a table such as [routes.image]")
    for name in (*file.providers, *file.routes, *file.webhooks):
        if not re.fullmatch(r"[\w.-]{1,100}", name):
            raise ConfigError(f"the name {name!r} may hold only letters, digits, '_', '-' and '.'")
    if any(not 1 <= len(name) <= MAX_OWNER_LENGTH for name in file.owners):
        raise ConfigError(f"owners: a name must have 1 to {MAX_OWNER_LENGTH} characters")
    providers = {
        name: read_provider(f"providers.{name}", table, kinds)
        for name, table in file.providers.items()
    }
    return Config(
        providers,
        {
            name: _snapshot(name, table, providers, kinds, folder)
            for name, table in file.routes.items()
        },
        {name: _read(OwnerEntry, table, f"owners.{name}") for name, table in file.owners.items()},
        {name: _webhook(name, table, file.routes) for name, table in file.webhooks.items()},
    )


def _holds_nul(value: object) -> bool:
    if isinstance(value, dict):
        value = [*value, *value.values()]
    return any(map(_holds_nul, value)) if isinstance(value, list) else "\0" in str(value)


def _webhook(name: str, table: dict[str, Any], routes: Collection[str]) -> WebhookEntry:
    entry = _read(WebhookEntry, table, f"webhooks.{name}")
    for route in entry.routes or ():
        if route not in routes:
            raise ConfigError(f"webhooks.{name}: {unknown_name('route', route, routes)}")
    return entry


def read_provider(where: str, table: dict[str, Any], kinds: Kinds) -> ProviderEntry:
    entry_type, _ = _choose("kind", table, kinds, where)
    return _read(entry_type, table, where)


def read_lone_member(
    where: str,
    table: dict[str, Any],
    provider: ProviderEntry,
    kinds: Kinds,
    kind: MediaKind,
    allowed: Collection[str],
) -> Member:
    """One that is on no route, as a peer's is."""
    entry = _read(kinds[provider.kind][1], provider.member_defaults() | table, where, Path())
    with _located(where):
        return to_member(entry, provider.abilities(kind, entry), allowed, set())


def _snapshot(
    name: str,
    table: dict[str, Any],
    providers: Mapping[str, ProviderEntry],
    kinds: Kinds,
    folder: Path,
) -> Snapshot:
    route = _read(RouteEntry, table, f"routes.{name}")
    read: dict[str, tuple[MemberEntry, Abilities]] = {}
    for number, member_table in enumerate(route.members, 1):
        where = f"routes.{name}, member {number}"
        provider = _choose("provider", member_table, providers, where)
        filled = provider.member_defaults() | member_table
        entry = _read(kinds[provider.kind][1], filled, where, folder)
        with _located(where):
            read[where] = entry, provider.abilities(route.kind, entry)
    unclaimed = unclaimed_params(route.allow_params, read.values())
    members = []
    for where, (entry, abilities) in read.items():
        with _located(where):
            members.append(to_member(entry, abilities, route.allow_params, unclaimed))
            # A budget would rely on a bound that the provider never hears of.
            if (
                route.kind == "text"
                and entry.max_tokens
                and "max_tokens" not in members[-1].features
            ):
                raise ValueError("it cannot be sent max_tokens; set its own limit in extra_body")
    return Snapshot(**route.model_dump(exclude={"members"}), route=name, members=members)


@contextmanager
def _located(where: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ConfigError(f"{where}: {error}") from None


T = TypeVar("T")


def _choose(key: str, table: dict[str, Any], choices: Mapping[str, T], where: str) -> T:
    if key not in table:
        raise ConfigError(f"{where}: {key} is missing; choose from: {', '.join(choices)}")
    name = str(table[key])
    if name not in choices:
        raise ConfigError(f"{where}: {unknown_name(key, name, choices)}")
    return choices[name]


def _read(entry_type: type[E], table: dict[str, Any], where: str, folder: Path | None = None) -> E:
    for key in table:
        if key not in entry_type.model_fields:
            raise ConfigError(f"{where}: {unknown_name('key', key, entry_type.model_fields)}")
    try:
        return entry_type.model_validate(table, context={"folder": folder})
    except ValidationError as error:
        # Pydantic's own text quotes the value, which may be a secret put in the wrong place.
        first = error.errors()[0]
        place = ": ".join([where, *(str(part) for part in first["loc"][:1])])
        raise ConfigError(f"{place}: {first['msg'].removeprefix('Value error, ')}") from None
