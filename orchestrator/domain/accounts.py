"""What owners may use, what they have used, and what an operator's action came to."""

from datetime import date
from decimal import Decimal
from typing import Literal, get_args

from orchestrator.domain.generation import Money, Record

Dimension = Literal["day", "owner", "provider"]
DIMENSIONS: tuple[Dimension, ...] = get_args(Dimension)


class Limits(Record):
    """An owner's limits as they apply now, where None is no limit, and how much is in use."""

    owner: str
    max_running: int | None
    max_queued: int | None
    daily_budget: Money | None
    # Those of the three that come from `set_limits`, and not from the routes file.
    overridden: list[str]
    running: int
    queued: int
    spent_today: Money
    reserved: Money


class Usage(Record):
    """Totals of ended attempts that were, or may have been, billed.

    `cost` is the sum of the next three. It leaves out the `unpriced` attempts.
    """

    day: date | None = None
    owner: str | None = None
    provider: str | None = None
    attempts: int = 0
    outputs: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    cost: Money = Decimal(0)
    known: Money = Decimal(0)
    estimated: Money = Decimal(0)
    possibly_billed: Money = Decimal(0)
    unpriced: int = 0


class Estimate(Record):
    """What new jobs would cost with one attempt each. `most` has no bound if any is `unpriced`."""

    jobs: int
    repeats: int
    least: Money
    most: Money
    unpriced: int
    # Why a limit would refuse them now.
    refusal: str | None


class Erased(Record):
    jobs: int
    objects: int


class Retried(Record):
    """By the id of each old job: the id of its new one (None in a dry run), or the refusal."""

    jobs: dict[str, str | None]
    refused: dict[str, str]
