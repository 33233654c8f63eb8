"""Costs in words, which never pass off a call of unknown price as free."""

from collections.abc import Collection
from decimal import Decimal

from orchestrator.domain.accounts import Estimate, Usage
from orchestrator.domain.generation import Attempt, plain_amount
from orchestrator.domain.words import counted


def dollars(amount: Decimal) -> str:
    return f"${plain_amount(amount)}"


def total_of(attempts: Collection[Attempt]) -> Usage:
    def marked(status: str) -> Decimal:
        return sum((a.cost for a in attempts if a.cost and a.cost_status == status), Decimal(0))

    known, estimated, possible = map(marked, ("known", "estimated", "possibly_billed"))
    return Usage(
        cost=known + estimated + possible,
        known=known,
        estimated=estimated,
        possibly_billed=possible,
        unpriced=sum(attempt.cost is None for attempt in attempts),
    )


def describe_total(total: Usage) -> str:
    parts = {
        dollars(total.known): total.known or not (total.cost or total.unpriced),
        f"about {dollars(total.estimated)}": total.estimated,
        f"up to {dollars(total.possibly_billed)} that may be billed": total.possibly_billed,
        f"{counted(total.unpriced, 'attempt')} of unknown price": total.unpriced,
    }
    return ", plus ".join(words for words, applies in parts.items() if applies)


def describe_attempt(attempt: Attempt) -> str:
    if attempt.billed == "no":
        return "nothing"
    if attempt.cost is None:
        words = "billed, price unknown" if attempt.billed == "yes" else "may be billed"
    else:
        words = describe_total(total_of([attempt]))
    if attempt.input_tokens is None:
        return words
    return f"{words} ({attempt.input_tokens:,} tokens in, {attempt.output_tokens:,} out)"


def describe_estimate(estimate: Estimate) -> str:
    least, most = dollars(estimate.least), dollars(estimate.most)
    if not estimate.unpriced:
        return least if least == most else f"{least} to {most}"
    unknown = (
        f"{counted(estimate.unpriced, 'job')} may go to a member whose cost has no known bound"
    )
    return f"at least {least}; {unknown}" if estimate.least else f"unknown: {unknown}"
