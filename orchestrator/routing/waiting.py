"""Says in words what the jobs of a lane are waiting for."""

import re
from math import ceil

from orchestrator.routing.fleet import ANY_KEY, LOCAL, REMOTE, Fleet, Outage
from orchestrator.routing.lane import Lane
from orchestrator.routing.selection import ranks
from orchestrator.routing.snapshot import Member, Snapshot


def explain_wait(lane: Lane, snapshot: Snapshot, fleet: Fleet, *, quoting: bool = True) -> str:
    """Without `quoting` of providers' errors, it is fit to store with any owner's job."""
    is_served = any(advert.live and advert.serves(snapshot.route) for advert in fleet.adverts)
    if not is_served and not any(fleet.kind_of(m.provider) == REMOTE for m in snapshot.members):
        return "no worker is running for its route; start one with `orchestrator worker`"
    reasons = []
    for group in ranks(lane, snapshot):
        members = [snapshot.members[index] for index in group]
        outages = [fleet.outage(member, snapshot.route) for member in members]
        for member, outage in zip(members, outages, strict=True):
            reason = why_down(outage, quoting=quoting) if outage else why_busy(member, fleet)
            if reason is None:
                return "it is in line for a free worker slot"
            reasons.append(f"{member.name} is {'down' if outage else 'busy'}: {reason}")
        if not all(outages):
            break
    return "; ".join(reasons)


def gist(explanation: str) -> str:
    """The same for two explanations that differ only in a countdown."""
    return re.sub(r"\d+", "", explanation)


def why_down(outage: Outage, *, quoting: bool = True) -> str:
    breaker = outage.breaker
    if breaker is None:
        return outage.cause
    cause = f"its breaker is open ({breaker.error})" if quoting else outage.cause
    return cause + (f", next probe in {ceil(breaker.probe_in)} s" if breaker.probe_in else "")


def why_busy(member: Member, fleet: Fleet) -> str | None:
    breaker = fleet.breaker(member, ANY_KEY)
    if breaker and breaker.paused_for:
        return f"it is rate-limited for {ceil(breaker.paused_for)} s more"
    if fleet.providers[member.provider].at_limit:
        return "it is at its max_concurrency or requests_per_minute"
    serving = fleet.serving(member.provider)
    if not serving:
        named = {LOCAL: f"workers with `--local {member.provider}`", REMOTE: "peers' servers"}
        workers = named.get(fleet.kind_of(member.provider), "workers")
        return f"its {workers} have stopped, and get a minute to come back"
    if all(member.provider in advert.loading for advert in serving):
        is_remote = fleet.kind_of(member.provider) == REMOTE
        return "none of its peers is ready" if is_remote else "its model is not loaded yet"
    return None
