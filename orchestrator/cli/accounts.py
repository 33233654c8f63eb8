"""Commands about what owners have used, and may use."""

import csv
import sys
from collections.abc import Callable, Iterable, Sequence
from datetime import timedelta
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Option

import orchestrator
from orchestrator.cli.output import AsJson, inert, print_json, print_table, say
from orchestrator.cli.times import read_day
from orchestrator.domain import clock
from orchestrator.domain.errors import InvalidRequest
from orchestrator.domain.ids import ANY_OWNER
from orchestrator.domain.words import counted

if TYPE_CHECKING:
    from orchestrator.domain.accounts import Usage

DAYS = 30
TABLE_ROWS = 50
_TOTALS = (
    *("attempts", "outputs", "input_tokens", "output_tokens"),
    *("cost", "known", "estimated", "possibly_billed", "unpriced"),
)
_LIMIT_WORDS = {"file": None, "unlimited": "Infinity"}
_LIMIT_FORMS = "N|unlimited|file"


def usage(
    by: Annotated[str, Option(help="What to total by.")] = "day,owner,provider",
    owner: Annotated[str | None, Option(help="Only this owner's.")] = None,
    provider: Annotated[str | None, Option(help="Only this provider's.")] = None,
    since: Annotated[
        str | None, Option(help="The first day, in UTC; or 7d.", show_default=f"{DAYS} days in all")
    ] = None,
    until: Annotated[str, Option(help="The last day.")] = "today",
    limit: Annotated[
        int | None, Option(min=1, help="At most this many rows.", show_default="50 in a table")
    ] = None,
    as_json: AsJson = False,
    as_csv: Annotated[bool, Option("--csv", help="Print CSV.")] = False,
) -> None:
    """Show what was spent, by day, owner and provider."""
    from orchestrator.domain.accounts import DIMENSIONS

    if as_json and as_csv:
        raise InvalidRequest("choose --json or --csv")
    last = read_day("--until", until)
    first = last - timedelta(days=DAYS - 1) if since is None else read_day("--since", since)
    if first > last:
        raise InvalidRequest(f"--since ({first}) is after --until ({last})")
    scope: Any = ANY_OWNER if owner is None else owner
    totals = partial(
        orchestrator.Client().usage, owner=scope, provider=provider, since=first, until=last
    )
    groups = by.lower().replace(",", " ").split()
    columns = [*(name for name in DIMENSIONS if name in groups), *_TOTALS]
    most = limit or (None if as_json or as_csv else TABLE_ROWS)
    rows = (_cells(row, columns) for row in _rows(totals, groups, most))
    [total] = totals(by=()) or [orchestrator.Usage()]
    if as_json:
        _print_json(
            {"since": str(first), "until": str(last), "total": _cells(total, _TOTALS)}, rows
        )
    elif as_csv:
        _print_csv(columns, rows)
    else:
        _print_table(columns, list(rows), total, f"from {first} to {last} (UTC)")


def limits(
    owner: Annotated[str, typer.Argument(help="`default` is every owner without an entry.")],
    max_running: Annotated[str | None, Option(metavar=_LIMIT_FORMS, help="Jobs at once.")] = None,
    max_queued: Annotated[str | None, Option(metavar=_LIMIT_FORMS, help="Jobs waiting.")] = None,
    daily_budget: Annotated[str | None, Option(metavar=_LIMIT_FORMS, help="USD a day.")] = None,
    as_json: AsJson = False,
) -> None:
    """Show an owner's limits, or set them over the routes file's. They outlast `apply`."""
    given = {"max_running": max_running, "max_queued": max_queued, "daily_budget": daily_budget}
    changes: Any = {
        name: _LIMIT_WORDS.get(text.lower(), text.removeprefix("$"))
        for name, text in given.items()
        if text is not None
    }
    client = orchestrator.Client()
    found = client.set_limits(owner, **changes) if changes else client.limits(owner)
    now = found.model_dump(mode="json")
    if as_json:
        print_json(now)
        return
    spent = f"{now['spent_today']} spent on {clock.now():%Y-%m-%d}, {now['reserved']} reserved"
    used = {"max_running": now["running"], "max_queued": now["queued"], "daily_budget": spent}
    rows = [
        (
            name,
            "unlimited" if now[name] is None else now[name],
            "set here" if name in found.overridden else "routes file",
            in_use,
        )
        for name, in_use in used.items()
    ]
    print_table(("limit", "value", "from", "in use"), rows)


def _rows(
    totals: Callable[..., list["Usage"]], by: list[str], most: int | None
) -> Iterable["Usage"]:
    if most is None and {"day", "owner"} <= {*by}:
        # A day at a time, since a year of every owner's rows may not fit in memory.
        days = dict.fromkeys(row.day for row in totals(by={*by} - {"owner"}))
        return (row for day in days for row in totals(by=by, since=day, until=day))
    rows = totals(by=by, limit=most and most + 1)
    if most and len(rows) > most:
        say(f"Showing the first {counted(most, 'row')}; --limit or --csv gives more.")
    return rows[:most]


def _cells(row: "Usage", columns: Sequence[str]) -> dict[str, Any]:
    fields = row.model_dump(mode="json")
    return {name: fields[name] for name in columns}


def _print_json(summary: dict[str, Any], rows: Iterable[dict[str, Any]]) -> None:
    from pydantic_core import to_json

    sys.stdout.write(to_json(summary).decode().removesuffix("}") + ',"rows":[')
    sys.stdout.writelines("," * bool(n) + to_json(row).decode() for n, row in enumerate(rows))
    print("]}")


def _print_csv(columns: list[str], rows: Iterable[dict[str, Any]]) -> None:
    writer = csv.writer(sys.stdout)
    writer.writerow(columns)
    for row in rows:
        row |= {name: inert(row[name]) for name in ("owner", "provider") if name in row}
        writer.writerow(row.values())


def _print_table(columns: list[str], rows: list[Any], total: "Usage", period: str) -> None:
    from orchestrator.domain.costs import describe_total

    if rows:
        print_table([name.replace("_", " ") for name in columns], [[*r.values()] for r in rows])
        print()
    print(f"{counted(total.attempts, 'attempt')} {period}: {describe_total(total)}.")
