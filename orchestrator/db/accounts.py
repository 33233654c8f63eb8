"""Owners' limits, and the ledger."""

from collections.abc import Collection, Mapping
from datetime import date

from orchestrator.db.query import Query, all_of, dump, first
from orchestrator.domain.accounts import DIMENSIONS, Dimension, Limits, Usage

_ORDER = ("day DESC", "cost DESC", "owner", "provider")
_SUMS = """
    sum(attempts) AS attempts, sum(outputs) AS outputs, sum(input_tokens) AS input_tokens,
    sum(output_tokens) AS output_tokens, sum(known) AS known, sum(estimated) AS estimated,
    sum(possibly_billed) AS possibly_billed, sum(unpriced) AS unpriced"""


def set_limits(owner: str, changes: Mapping[str, object]) -> Query[str | None]:
    """Gives the problem that stopped it, if any."""
    sql = "SELECT orchestrator.set_limits(%(owner)s, %(changes)s)"
    return Query(sql, first, {"owner": owner, "changes": dump(changes)})


def limits(owner: str) -> Query[Limits]:
    sql = "SELECT orchestrator.describe_limits(%(owner)s)::text"
    return Query(sql, lambda rows: Limits.model_validate_json(rows[0]), {"owner": owner})


def provider_names() -> Query[list[str]]:
    sql = """SELECT name FROM orchestrator.providers
             UNION SELECT provider FROM orchestrator.ledger WHERE owner = ''"""
    return Query(sql, list)


def usage(
    by: Collection[Dimension],
    owner: str | None,
    provider: str | None,
    since: date | None,
    until: date | None,
    limit: int | None,
) -> Query[list[Usage]]:
    """The latest day first, and within a day the greatest cost."""
    groups = [name for name in DIMENSIONS if name in by]
    # The rows of the owner '' are each provider's totals, which saves adding up every owner's.
    where = all_of(
        {
            "owner = %(owner)s": owner,
            "owner <> ''" if "owner" in by else "owner = ''": not owner,
            "provider = %(provider)s": provider,
            "day >= %(since)s": since,
            "day <= %(until)s": until,
        }
    )
    # Its rows are by all three already, so the latest can be read without the others.
    rows = f"SELECT * FROM orchestrator.ledger WHERE {where}"
    if len(groups) < len(DIMENSIONS):
        rows = f"""SELECT {", ".join([*groups, _SUMS])} FROM orchestrator.ledger WHERE {where}
                   GROUP BY {", ".join(groups) or "()"} HAVING count(*) > 0"""
    order = [term for term in _ORDER if term.split()[0] in (*groups, "cost")]
    sql = f"""
        SELECT to_json(line)::text FROM (
            SELECT {"".join(f"{name}, " for name in groups)} attempts, outputs, input_tokens,
                   output_tokens, cost::text, known::text, estimated::text, possibly_billed::text,
                   unpriced
            FROM (SELECT *, known + estimated + possibly_billed AS cost FROM ({rows}) totals
                  ORDER BY {", ".join(order)} LIMIT %(limit)s) page) line"""
    params = {"owner": owner, "provider": provider, "since": since, "until": until, "limit": limit}
    return Query(sql, lambda found: list(map(Usage.model_validate_json, found)), params)
