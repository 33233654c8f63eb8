"""What an attempt cost. The most that it could cost is worked out at enqueue, by the database."""

from dataclasses import dataclass
from decimal import Decimal
from typing import NamedTuple

from orchestrator.domain.failure import Failure
from orchestrator.domain.generation import CostStatus
from orchestrator.routing.entries import TokenPrice
from orchestrator.routing.snapshot import Member

# English prose has about four. Code and other languages have fewer, and a budget should err high.
BYTES_PER_TOKEN = 3
# The answer was whole, and so is its usage.
_REFUSALS = ("content_policy", "no_output")


class Tokens(NamedTuple):
    input: int
    output: int
    # Both are among `input`.
    cached: int = 0
    cache_written: int = 0


class Cost(NamedTuple):
    amount: Decimal | None
    status: CostStatus


UNPRICED = Cost(None, "unpriced")


@dataclass(frozen=True, slots=True)
class Bought:
    """What the calls of one attempt came to."""

    outputs: int
    # None unless every call that gave an output counted its tokens.
    tokens: Tokens | None
    # Of the outputs asked for, the share whose calls failed but may be billed.
    in_doubt: Decimal = Decimal(0)


def guess_tokens(price: TokenPrice, sent: list[str], images: int, texts: list[str]) -> Tokens:
    def count(parts: list[str]) -> int:
        return -(-sum(len(part.encode(errors="replace")) for part in parts) // BYTES_PER_TOKEN)

    return Tokens(count(sent) + images * price.tokens_per_image, count(texts))


def of_success(
    member: Member, reserved: Decimal | None, bought: Bought, guess: Tokens | None
) -> Cost:
    """`guess` stands in for tokens that were not counted. Without one, the reservation does."""
    price = member.cost_per_million_tokens
    if price is None and member.cost is None:
        return UNPRICED
    amount, is_exact = (member.cost or Decimal(0)) * bought.outputs, True
    if price and (price.input or price.output):
        tokens = bought.tokens or guess
        if tokens is None:
            return UNPRICED if reserved is None else Cost(reserved, "estimated")
        amount += _for_tokens(price, tokens)
        if bought.tokens is None and reserved is not None:
            amount = min(amount, reserved)
        has_no_price = tokens.cache_written or (tokens.cached and price.cached_input is None)
        is_exact = bought.tokens is not None and not has_no_price
    if bought.in_doubt and reserved != 0:
        amount += ((reserved or 0) * bought.in_doubt).quantize(Decimal("1e-12"))
        is_exact = False
    return Cost(amount, "known" if is_exact else "estimated")


def of_failure(
    member: Member, reserved: Decimal | None, failure: Failure, tokens: Tokens | None
) -> Cost:
    """Only what is surely unbilled releases the reservation."""
    if failure.billed == "no" or reserved == 0:
        return Cost(Decimal(0), "known")
    amount, price = reserved, member.cost_per_million_tokens
    if price and tokens and not member.cost and failure.code in _REFUSALS:
        amount = _for_tokens(price, tokens)
    if amount is None:
        return UNPRICED
    return Cost(amount, "estimated" if failure.billed == "yes" else "possibly_billed")


def _for_tokens(price: TokenPrice, tokens: Tokens) -> Decimal:
    cached_price = price.input if price.cached_input is None else price.cached_input
    for_input = (tokens.input - tokens.cached) * price.input + tokens.cached * cached_price
    return (for_input + tokens.output * price.output).scaleb(-6)
