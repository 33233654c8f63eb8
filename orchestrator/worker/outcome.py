"""Turns the result of an attempt into what is written for it."""

from decimal import Decimal
from typing import Any

from orchestrator.domain.failure import Failure
from orchestrator.domain.generation import Error, Output
from orchestrator.domain.lease import Lease, Settlement, Work
from orchestrator.providers import parts
from orchestrator.providers.call import Answer, Receipt
from orchestrator.providers.tokens import read_tokens
from orchestrator.routing import failover, pricing
from orchestrator.routing.fleet import Fleet
from orchestrator.routing.snapshot import Member, Snapshot


def succeeded(
    lease: Lease,
    snapshot: Snapshot,
    work: Work,
    answer: Answer,
    images: list[Output],
    receipt: Receipt,
) -> Settlement:
    member = snapshot.members[lease.member]
    outputs = images + [Output(kind="text", text=text) for text in answer.texts]
    bought = pricing.Bought(
        outputs=len(answer.images) + len(answer.texts) + answer.withheld,
        tokens=None if receipt.uncounted else read_tokens(receipt.usage),
        in_doubt=Decimal(receipt.in_doubt) / work.params.get("n", 1),
    )
    guess = None if bought.tokens else _guess_tokens(snapshot, member, work, answer)
    settlement = Settlement(
        id=lease.id,
        token=lease.token,
        outcome="succeeded",
        billed="yes",
        outputs_made=bought.outputs,
        status="succeeded",
        outputs=outputs,
        warnings=list(
            dict.fromkeys(receipt.warnings + _substitutions(work.params, member, outputs))
        ),
    )
    _charge(settlement, pricing.of_success(member, lease.reserved, bought, guess), bought.tokens)
    return settlement


def failed(
    lease: Lease, failure: Failure, snapshot: Snapshot, fleet: Fleet, receipt: Receipt | None = None
) -> Settlement:
    settlement = Settlement(
        id=lease.id,
        token=lease.token,
        outcome="unknown" if failure.lost else "failed",
        billed=failure.billed,
        attempt_error=Error(code=failure.code, message=failure.message),
        counted=failover.spends_attempt(lease, failure),
        wait=failure.wait,
        isolated=failure.isolated,
    )
    member = snapshot.members[lease.member]
    tokens = read_tokens(receipt.usage, failed=True) if receipt and not receipt.uncounted else None
    _charge(settlement, pricing.of_failure(member, lease.reserved, failure, tokens), tokens)
    step = failover.next_step(lease, failure, snapshot, fleet)
    if isinstance(step, Error):
        settlement.status, settlement.error = "failed", step
    else:
        settlement.lane = str(step.lane)
        settlement.delay, settlement.to_back = step.delay, step.to_back
    return settlement


def _charge(settlement: Settlement, cost: pricing.Cost, tokens: pricing.Tokens | None) -> None:
    settlement.cost, settlement.cost_status = cost
    if tokens:
        settlement.input_tokens, settlement.output_tokens = tokens.input, tokens.output


def _guess_tokens(
    snapshot: Snapshot, member: Member, work: Work, answer: Answer
) -> pricing.Tokens | None:
    """An image's tokens cannot be told from the image."""
    price = member.cost_per_million_tokens
    if price is None or snapshot.kind == "image":
        return None
    calls = len(parts.firsts(member, len(answer.texts)))
    earlier = (message["content"] for message in work.params.get("history", ()))
    sent = [snapshot.render(work.prompt), work.params.get("system", ""), *earlier] * calls
    return pricing.guess_tokens(price, sent, len(work.inputs) * calls, answer.texts)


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
