"""Which members a worker may offer to the jobs of a lane, and in what order."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import groupby

from orchestrator.routing.fleet import Fleet
from orchestrator.routing.lane import OVER_BUDGET, TRIED, UNUSABLE, Lane
from orchestrator.routing.snapshot import Snapshot

_MARKS = {
    TRIED: "failed before",
    UNUSABLE: "cannot take this request",
    OVER_BUDGET: "would exceed a daily_budget",
}


@dataclass(frozen=True, slots=True)
class Choice:
    member: int
    provider: str
    model: str
    weight: float
    key_id: str
    # The claim refuses a choice that was made on an outdated provider entry.
    revision: int
    reason: str


@dataclass(frozen=True, slots=True)
class Offer:
    """Members that share, by weight, the lane's jobs of at least `min_age` seconds."""

    choices: list[Choice]
    min_age: float
    probe: bool


def ranks(lane: Lane, snapshot: Snapshot) -> list[list[int]]:
    """The lane's members in groups, best first: untried before tried, then by tier."""

    def rank(index: int) -> tuple[bool, int]:
        return lane.was_tried(index), snapshot.members[index].tier

    return [list(group) for _, group in groupby(sorted(lane.usable, key=rank), rank)]


def offers(lane: Lane, snapshot: Snapshot, fleet: Fleet, keys: Mapping[str, str]) -> list[Offer]:
    """The offers of a worker that holds `keys`. The claim moves on only when one has no room.

    The claim also decides whether a probe is due, so no worker's clock matters.
    """
    result: list[Offer] = []
    min_age = 0.0
    notes = _history(lane, snapshot)
    for group in ranks(lane, snapshot):
        members = {index: snapshot.members[index] for index in group}
        outages = {index: fleet.outage(members[index], snapshot.route) for index in group}
        up = [index for index in group if outages[index] is None]
        down = [f"{members[i].name} skipped: {out.cause}" for i, out in outages.items() if out]
        total = sum(members[index].weight for index in up)
        choices = []
        for index, member in members.items():
            if member.provider not in keys or not fleet.providers[member.provider].enabled:
                continue
            if fleet.open_breaker(member, keys[member.provider]):
                why = [f"tier {member.tier}, the probe of its open breaker", *notes]
                probe = _choice(index, snapshot, fleet, keys, why)
                result.append(Offer([probe], min_age, probe=True))
            elif index in up:
                share = f", weight {member.weight:g} of {total:g}" if len(up) > 1 else ""
                why = [f"tier {member.tier}{share}", *notes, *down]
                choices.append(_choice(index, snapshot, fleet, keys, why))
        if choices:
            result.append(Offer(choices, min_age, probe=False))
        notes += down
        if up:
            if snapshot.overflow_after is None:
                break
            min_age = snapshot.overflow_after
            notes.append(f"tier {members[up[0]].tier} was still busy after {min_age:g} s")
    return result


def _history(lane: Lane, snapshot: Snapshot) -> list[str]:
    marked = zip(snapshot.members, lane.marks, strict=True)
    return [f"{member.name} {_MARKS[mark]}" for member, mark in marked if mark in _MARKS]


def _choice(
    index: int, snapshot: Snapshot, fleet: Fleet, keys: Mapping[str, str], why: list[str]
) -> Choice:
    member = snapshot.members[index]
    return Choice(
        member=index,
        provider=member.provider,
        model=member.model,
        weight=member.weight,
        key_id=keys[member.provider],
        revision=fleet.providers[member.provider].revision,
        reason="; ".join(why),
    )
