"""Turns the result of an attempt into what is written for it."""

from decimal import Decimal
from typing import Any

from orchestrator.domain.failure import Failure
from orchestrator.domain.generation import Error, Output
from orchestrator.domain.lease import Lease, Settlement
from orchestrator.providers.call import Answer
from orchestrator.routing import failover
from orchestrator.routing.fleet import Fleet
from orchestrator.routing.snapshot import Member, Snapshot


def succeeded(
    lease: Lease,
    member: Member,
    params: dict[str, Any],
    answer: Answer,
    images: list[Output],
    warnings: list[str],
) -> Settlement:
    outputs = images + [Output(kind="text", text=text) for text in answer.texts]
    made = len(answer.images) + len(answer.texts) + answer.withheld
    return Settlement(
        id=lease.id,
        token=lease.token,
        outcome="succeeded",
        billed="yes",
        cost=None if member.cost is None else member.cost * made,
        status="succeeded",
        outputs=outputs,
        warnings=list(dict.fromkeys(warnings + _substitutions(params, member, outputs))),
    )


def failed(lease: Lease, failure: Failure, snapshot: Snapshot, fleet: Fleet) -> Settlement:
    settlement = Settlement(
        id=lease.id,
        token=lease.token,
        outcome="unknown" if failure.lost else "failed",
        billed=failure.billed,
        cost=Decimal(0) if failure.billed == "no" else None,
        attempt_error=Error(code=failure.code, message=failure.message),
        counted=failover.spends_attempt(lease, failure),
        wait=failure.wait,
        isolated=failure.isolated,
    )
    step = failover.next_step(lease, failure, snapshot, fleet)
    if isinstance(step, Error):
        settlement.status, settlement.error = "failed", step
    else:
        settlement.lane = str(step.lane)
        settlement.delay, settlement.to_back = step.delay, step.to_back
    return settlement


def _substitutions(params: dict[str, Any], member: Member, outputs: list[Output]) -> list[str]:
    # The count and the size are told by what came.
    fixed = (params.keys() & member.extra_body.keys()) - {"n", "size"}
    warnings = [
        f"the route sets {name} itself"
        for name in sorted(fixed)
        if params[name] != member.extra_body[name]
    ]
    if len(outputs) != (count := params.get("n", 1)):
        warnings.append(f"asked for {count} output{'s' * (count > 1)} and got {len(outputs)}")
    if asked := params.get("size"):
        sizes = (f"{output.width}x{output.height}" for output in outputs if output.width)
        warnings += [f"asked for {asked} and got {size}" for size in sizes if size != asked]
    return warnings
