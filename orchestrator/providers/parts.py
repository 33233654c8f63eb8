"""Splits a job into the calls that its member needs, and puts their results together again."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any
from uuid import uuid4

from orchestrator.domain.failure import Failure
from orchestrator.domain.lease import RemoteJob
from orchestrator.providers.call import Answer, Call, Receipt
from orchestrator.providers.tokens import read_tokens
from orchestrator.routing.snapshot import Member


@dataclass(slots=True)
class Part:
    number: int
    call: Call
    # Set for as long as it may be running at the provider.
    remote_job: RemoteJob | None = None
    result: Answer | Failure | None = None
    was_accepted: bool = False
    # While it is on its way to the provider, or its result on the way back.
    in_transit: bool = False

    @property
    def is_in_doubt(self) -> bool:
        """Whether it gave nothing, and yet may be billed."""
        if isinstance(self.result, Failure):
            return self.result.billed != "no"
        return self.result is None and (self.in_transit or self.was_accepted)

    def accept(self, job: RemoteJob) -> None:
        self.remote_job, self.call.receipt.request_id = job, job.id
        self.was_accepted = True


def firsts(member: Member, n: int) -> range:
    """For each call that `n` outputs take, where its outputs begin among them."""
    return range(0, n, member.outputs_per_call or n)


def split(call: Call) -> list[Part]:
    starts = firsts(call.member, call.n)
    parts = []
    for number, first in enumerate(starts):
        params = params_for(call.params, first, min(starts.step, call.n - first))
        # Spelled out, since `replace` is several times slower.
        same = call.kind, call.member, call.prompt, params, call.inputs, call.mask, call.feed
        parts.append(Part(number, Call(*same, first=first, id=str(uuid4()))))
    return parts


def joined_answer(parts: Sequence[Part]) -> Answer | None:
    answers = [part.result for part in parts if isinstance(part.result, Answer)]
    if not answers:
        return None
    return Answer(
        [image for answer in answers for image in answer.images],
        [text for answer in answers for text in answer.texts],
        sum(answer.withheld for answer in answers),
    )


def gravest(failures: Sequence[Failure]) -> Failure:
    """A refused prompt must not be shopped around, nor a call that may be billed go uncounted."""
    worst = max(failures, key=lambda f: (f.code == "content_policy", f.lost, f.billed != "no"))
    worst = worst.without_traceback()
    if worst.billed == "no" and any(failure.billed != "no" for failure in failures):
        worst.billed = "maybe"
    return worst


def joined_receipt(parts: Sequence[Part]) -> Receipt:
    ids, usage, warnings = [], None, []
    for part in parts:
        receipt = part.call.receipt
        ids += [str(receipt.request_id)] if receipt.request_id else []
        usage = _added(usage, receipt.usage) if isinstance(receipt.usage, dict) else usage
        warnings += receipt.warnings
        if isinstance(part.result, Failure):
            warnings.append(f"one of {len(parts)} calls failed: {part.result.message}")
    return Receipt(
        ", ".join(ids) or None,
        usage,
        warnings=warnings,
        in_doubt=sum(part.call.n for part in parts if part.is_in_doubt),
        uncounted=len(parts) > 1 and _any_uncounted(parts),
    )


def params_for(whole: dict[str, Any], first: int, n: int) -> dict[str, Any]:
    """Those of the `n` outputs that begin at `first`."""
    params = {name: value for name, value in whole.items() if name != "n"}
    if n > 1:  # Some models refuse it even at its default.
        params["n"] = n
    if "seed" in params:  # With one seed, every call would buy the same picture.
        params["seed"] = (params["seed"] + first) % 2**63
    return params


def _any_uncounted(parts: Sequence[Part]) -> bool:
    answered = [part for part in parts if isinstance(part.result, Answer)]
    return not answered or not all(read_tokens(part.call.receipt.usage) for part in answered)


def _added(total: Any, more: Any) -> Any:
    if isinstance(total, dict) and isinstance(more, dict):
        return total | {name: _added(total.get(name), value) for name, value in more.items()}
    if isinstance(total, list) and isinstance(more, list):
        return total + more
    return total + more if {type(total), type(more)} <= {int, float} else more
