"""Reads token counts out of the `usage` that providers give, each in a shape of its own."""

from collections.abc import Mapping
from typing import Any

from orchestrator.routing.pricing import Tokens

_INPUT = ("input_tokens", "prompt_tokens", "promptTokenCount", "input_token_count")
_OUTPUT = ("output_tokens", "completion_tokens", "candidatesTokenCount", "output_token_count")
_TOTAL = ("total_tokens", "totalTokenCount")
_DETAILS = ("prompt_tokens_details", "input_tokens_details")
_MOST = 10**12


def read_tokens(usage: Mapping[str, Any] | None, *, failed: bool = False) -> Tokens | None:
    """Servers that count nothing often send zeros, so only a failure may have no output."""
    if not isinstance(usage, Mapping):
        return None
    # Anthropic counts cached input apart from the rest. The others count it among it.
    read = _count(usage, "cache_read_input_tokens")
    written = _count(usage, "cache_creation_input_tokens")
    taken = _count(usage, *_INPUT) + read + written + _count(usage, "toolUsePromptTokenCount")
    cached = read or _count(usage, "cachedContentTokenCount", "prompt_cache_hit_tokens")
    for name in _DETAILS:
        if isinstance(details := usage.get(name), Mapping):
            cached = cached or _count(details, "cached_tokens")
    # Some leave reasoning out of the output, though they bill it, and count it only in the total.
    made = _count(usage, *_OUTPUT) + _count(usage, "thoughtsTokenCount")
    made = max(made, _count(usage, *_TOTAL) - taken)
    if not taken or not (made or failed):
        return None
    return Tokens(taken, made, min(cached, taken), written)


def _count(usage: Mapping[str, Any], *names: str) -> int:
    counts = (usage.get(name, 0) for name in names)
    return next((int(n) for n in counts if type(n) in (int, float) and 0 < n < _MOST), 0)
