"""The first page: how the system is doing, now and lately."""

from collections import Counter
from collections.abc import Mapping
from datetime import UTC, date, timedelta
from itertools import accumulate
from typing import Any, Literal

from fastapi import APIRouter, Response

from orchestrator.client import reports
from orchestrator.db import charts, gallery, upkeep
from orchestrator.db.charts import Period
from orchestrator.domain.accounts import Usage
from orchestrator.domain.words import duration
from orchestrator.server.callers import ask
from orchestrator.server.dashboard.charts import Chart, Series
from orchestrator.server.dashboard.jobs import find_cards, known_routes
from orchestrator.server.dashboard.pages import money, render
from orchestrator.server.dashboard.sessions import LoggedIn

# The minutes in a period, and how many periods.
SPANS = {"15m": (1, 15), "1h": (1, 60), "6h": (5, 72), "24h": (20, 72)}
SPEND_DAYS = 14
LATEST = 8
_COLOURS = ("accent", "teal", "amber", "pink")

router = APIRouter()


@router.get("/")
async def overview(
    visit: LoggedIn, span: Literal["15m", "1h", "6h", "24h"] = "1h", route: str = ""
) -> Response:
    client, (minutes, count) = visit.client, SPANS[span]
    await known_routes(client, route)
    await ask(client, upkeep.count_minutes())
    periods = await ask(client, charts.periods(timedelta(minutes=minutes), count, route or None))
    today = periods[-1].start.astimezone(UTC).date()
    days = [today - timedelta(days=back) for back in reversed(range(SPEND_DAYS))]
    usage = await client.usage(by=["day", "provider"], since=days[0])
    status = await client._with_backend(reports.status)
    return render(
        visit.request,
        "overview",
        span=span,
        spans=SPANS,
        route=route,
        status=status,
        shown=[each for each in status["routes"] if route in ("", each["route"])],
        totals=_totals(periods, [line for line in usage if line.day == today]),
        charts=_recent(periods, minutes) | {"spend": _spend(usage, days)},
        cards=await find_cards(client, gallery.Filter("succeeded", route or None), LATEST),
    )


def percentile(latencies: Mapping[int, int], share: float) -> float | None:
    """In seconds: the middle of its bucket, and so within a tenth of the truth."""
    buckets, wanted = sorted(latencies), share * sum(latencies.values())
    so_far = zip(buckets, accumulate(latencies[bucket] for bucket in buckets), strict=True)
    return next((2 ** ((b - 0.5) / 4) / 1000 for b, jobs in so_far if jobs >= wanted), None)


def _totals(periods: list[Period], today: list[Usage]) -> dict[str, Any]:
    latencies: Counter[int] = Counter()
    for period in periods:
        latencies.update(period.latencies)
    return {
        "succeeded": sum(period.succeeded for period in periods),
        "failed": sum(period.failed for period in periods),
        "median": percentile(latencies, 0.5),
        "slow": percentile(latencies, 0.95),
        "spent": sum(line.cost for line in today),
        "unpriced": sum(line.unpriced for line in today),
    }


def _recent(periods: list[Period], minutes: int) -> dict[str, Chart]:
    labels = [f"{period.start.astimezone(UTC):%H:%M}" for period in periods]
    depth = [
        Series("Queued", "accent", [period.queued for period in periods]),
        Series("Running", "teal", [period.running for period in periods]),
    ]
    ended = [
        Series(status.title(), status, [getattr(period, status) / minutes for period in periods])
        for status in ("succeeded", "failed", "cancelled")
    ]
    times = [
        Series(name, colour, [percentile(period.latencies, share) for period in periods])
        for name, colour, share in (("Median", "accent", 0.5), ("95th percentile", "amber", 0.95))
    ]
    return {
        "depth": Chart(labels, depth, _count, least_top=2),
        "throughput": Chart(labels, ended, _count, stacked=True),
        "latency": Chart(labels, times, duration),
    }


def _spend(usage: list[Usage], days: list[date]) -> Chart:
    providers = {line.provider for line in usage if line.cost}

    def daily(names: set[str | None]) -> list[float]:
        lines = [line for line in usage if line.provider in names]
        return [float(sum(line.cost for line in lines if line.day == day)) for day in days]

    dearest = sorted(providers, key=lambda name: -sum(daily({name})))[: len(_COLOURS)]
    dearest.sort(key=str)  # So that colours stay put when one provider overtakes another.
    series = [Series(str(n), c, daily({n})) for n, c in zip(dearest, _COLOURS, strict=False)]
    if any(others := daily(providers - set(dearest))):
        series.append(Series("Others", "cancelled", others))
    return Chart([f"{day.day} {day:%b}" for day in days], series, money, stacked=True)


def _count(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
