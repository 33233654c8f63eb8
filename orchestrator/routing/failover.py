"""What becomes of a job after an attempt fails."""

import random
from dataclasses import dataclass

from orchestrator.domain.failure import ACCOUNT_FAULTS, Failure
from orchestrator.domain.generation import Error
from orchestrator.domain.lease import Lease
from orchestrator.routing.fleet import Fleet
from orchestrator.routing.lane import TRIED, UNUSABLE, Lane
from orchestrator.routing.snapshot import Snapshot

CALLERS_FAULTS = frozenset({"invalid_request", "content_policy"})
# These say nothing against the member that a pause or a breaker does not already say. Leaving
# it untried lets a worker with a good key still call it.
NOT_HELD_AGAINST_MEMBER = ACCOUNT_FAULTS | {"rate_limited", "worker_lost"}
MAX_BACKOFF = 60.0


@dataclass(frozen=True, slots=True)
class Requeue:
    lane: Lane
    delay: float = 0
    to_back: bool = False


def spends_attempt(lease: Lease, failure: Failure) -> bool:
    if failure.code == "rate_limited" or failure.never_started:
        return failure.billed != "no"  # In mid-stream it has a price, and must not repeat freely.
    is_its_own = failure.isolated or failure.code in CALLERS_FAULTS
    return not lease.probe or failure.billed != "no" or is_its_own


def next_step(lease: Lease, failure: Failure, snapshot: Snapshot, fleet: Fleet) -> Requeue | Error:
    """Where the job goes next, or the error that it ends with."""
    lane = Lane.parse(lease.lane)
    if failure.code == "invalid_request":
        lane = lane.marked(lease.member, UNUSABLE)
    spent = lease.spent + spends_attempt(lease, failure)
    if failure.code == "content_policy" or not lane.usable or spent > snapshot.max_failover:
        return _final_error(lease, failure, spent)

    others_up = [
        index
        for index in lane.usable
        if index != lease.member and not fleet.outage(snapshot.members[index], snapshot.route)
    ]
    # Waiting jobs take turns to probe, so that one bad job cannot keep a breaker open.
    if lease.probe and not others_up:
        return Requeue(lane, to_back=True)
    if failure.code in NOT_HELD_AGAINST_MEMBER:
        return Requeue(lane)

    untried_is_up = any(not lane.was_tried(index) for index in others_up)
    repeating = not untried_is_up or spent >= len(lane.marks)
    if failure.code != "invalid_request":
        lane = _after_trying(lane, lease.member)
    return Requeue(lane, backoff(spent) if repeating and not lease.probe else 0)


def backoff(spent: int) -> float:
    return min(MAX_BACKOFF, 2.0 ** (spent - 1)) * random.uniform(0.5, 1)


def _after_trying(lane: Lane, member: int) -> Lane:
    lane = lane.marked(member, TRIED)
    if all(lane.was_tried(index) for index in lane.usable):
        # A new round, or the lowest tier would get every retry.
        return lane.with_all_new().marked(member, TRIED)
    return lane


def _final_error(lease: Lease, failure: Failure, spent: int) -> Error:
    cause = f"{lease.provider}: {failure.message}"
    if failure.code in CALLERS_FAULTS:
        return Error(code=failure.code, message=cause)
    attempts = "1 attempt" if spent == 1 else f"{spent} attempts"
    message = f"gave up after {attempts}; the last was {failure.code} at {cause}"
    return Error(code="failover_exhausted", message=message)
