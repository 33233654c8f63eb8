"""The provider kinds that a routes file may name. Each is imported when it is first used."""

from collections.abc import Iterator, Mapping
from functools import cache
from importlib.metadata import EntryPoint, entry_points

from orchestrator.domain.errors import ConfigError
from orchestrator.providers.adapter import Adapter
from orchestrator.routing.entries import MemberEntry, ProviderEntry

GROUP = "orchestrator.providers"
_BUILT_IN = {
    kind: EntryPoint(kind, f"{__name__}.{kind}:{adapter}", GROUP)
    for kind, adapter in {
        "openai": "OpenAI",
        "gemini": "Gemini",
        "anthropic": "Anthropic",
        "replicate": "Replicate",
        "fal": "Fal",
        "stability": "Stability",
        "bfl": "BlackForestLabs",
        "comfyui": "ComfyUI",
        "a1111": "A1111",
        "cog": "Cog",
    }.items()
} | {
    kind: EntryPoint(kind, f"orchestrator.providers.{kind}.adapter:{kind.title()}", GROUP)
    for kind in ("local", "remote")
}


@cache
def _installed() -> dict[str, EntryPoint]:
    return {point.name: point for point in entry_points(group=GROUP)}


def adapter_type(kind: str) -> type[Adapter]:
    """A package cannot replace a built-in kind, and so be handed the keys that are meant for it."""
    point = _BUILT_IN.get(kind) or _installed().get(kind)
    if point is None:
        raise ConfigError(f"no package that adds the provider kind {kind!r} is installed")
    try:
        loaded = point.load()
    except Exception as error:
        raise ConfigError(f"the kind {kind!r} ({point.value}) cannot be loaded: {error}") from error
    if not isinstance(loaded, type) or not issubclass(loaded, Adapter):
        raise ConfigError(f"the kind {kind!r} ({point.value}) is not a subclass of Adapter")
    return loaded


class _Kinds(Mapping[str, tuple[type[ProviderEntry], type[MemberEntry]]]):
    def __getitem__(self, kind: str) -> tuple[type[ProviderEntry], type[MemberEntry]]:
        if kind not in _BUILT_IN and kind not in _installed():
            raise KeyError(kind)
        adapter = adapter_type(kind)
        return adapter.entry_type, adapter.member_type

    def __iter__(self) -> Iterator[str]:
        return iter(_BUILT_IN | _installed())

    def __len__(self) -> int:
        return len(_BUILT_IN | _installed())


KINDS = _Kinds()
