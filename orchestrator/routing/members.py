"""Works out what each member of a route can honour, from its kind and its own entry."""

from collections.abc import Collection, Mapping
from typing import Any

from orchestrator.domain.errors import unknown_name
from orchestrator.domain.request import FEATURES
from orchestrator.routing.abilities import Abilities
from orchestrator.routing.entries import MemberEntry
from orchestrator.routing.snapshot import Member

# What providers call the number of outputs, and the limit on their tokens.
_COUNT_FIELDS = ("n", "num_outputs", "num_images", "batch_size", "candidateCount")
_TOKEN_FIELDS = ("max_tokens", "max_completion_tokens", "max_new_tokens", "maxOutputTokens")


def unclaimed_params(
    allowed: Collection[str], members: Collection[tuple[MemberEntry, Abilities]]
) -> set[str]:
    """The parameters that go to every member, since none is known to be the one that takes them.

    Any other goes only to those that are: many providers ignore what they do not know.
    """
    known = {
        name for entry, able in members for name in (*able.features, *able.mapped, *entry.supports)
    }
    return set(allowed) - known - FEATURES


def to_member(
    entry: MemberEntry, able: Abilities, allowed: Collection[str], unclaimed: set[str]
) -> Member:
    """Raises `ValueError` where the entry claims what cannot be so."""
    names = FEATURES.union(allowed)
    passed_on = names - FEATURES if able.open_to_params else set()
    known = {"n", *able.features, *able.mapped}
    _check_names(entry, able, names, sendable={*known, *able.optional, *passed_on})

    each = min(filter(None, (able.outputs_per_call, entry.outputs_per_call)), default=None)
    features = {*known, *entry.supports, *(unclaimed & passed_on)} & (names - set(entry.lacks))
    if each == 1 and (not able.calls_differ or "seed" in entry.extra_body):
        features.discard("n")
    requires = {*able.requires, *entry.requires}
    if unmet := sorted(requires - features):
        raise ValueError(f"it requires {unmet[0]!r}, which it cannot honour")
    if "mask" in entry.supports and "inputs" not in features:
        raise ValueError("supports: a mask needs inputs too")
    fields = entry.model_dump(exclude_none=True)
    return Member(
        provider=entry.provider,
        model=entry.model,
        tier=entry.tier,
        weight=entry.weight,
        cost=entry.cost,
        cost_per_million_tokens=entry.cost_per_million_tokens,
        max_tokens=entry.max_tokens,
        fixed_outputs=_fixed(entry.extra_body, _COUNT_FIELDS),
        fixed_tokens=_fixed(entry.extra_body, _TOKEN_FIELDS),
        count_params=[name for name in _COUNT_FIELDS if name in features - FEATURES],
        token_params=[name for name in _TOKEN_FIELDS if name in features - FEATURES],
        extra_body=entry.extra_body,
        features=sorted(features),
        requires=sorted(requires),
        lacks_with_inputs=sorted(able.lacks_with_inputs),
        max_inputs=min(able.max_inputs, entry.max_inputs or able.max_inputs),
        min_inputs=able.min_inputs,
        outputs_per_call=each,
        options={
            key: value for key, value in fields.items() if key not in MemberEntry.model_fields
        },
    )


def _fixed(body: Mapping[str, Any], names: Collection[str]) -> int | None:
    nested = (_fixed(value, names) for value in body.values() if isinstance(value, dict))
    found = (*nested, *(body.get(name) for name in names))
    return max(
        (value for value in found if type(value) is int and 0 < value <= 10**7), default=None
    )


def _check_names(
    entry: MemberEntry, able: Abilities, names: Collection[str], sendable: set[str]
) -> None:
    for key in ("supports", "lacks", "requires"):
        if unknown := [name for name in getattr(entry, key) if name not in names]:
            raise ValueError(f"{key}: {unknown_name('feature', unknown[0], names)}")
    if unknown := sorted(name for name in able.mapped if name not in names):
        raise ValueError(f"{unknown_name('name', unknown[0], names)} (others need allow_params)")
    if unsendable := sorted(set(entry.supports) - sendable):
        raise ValueError(f"supports: this member has no way to send {unsendable[0]!r}")
