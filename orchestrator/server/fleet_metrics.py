"""The state of the whole system, as gauges. Every server gives the same."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from prometheus_client.core import GaugeMetricFamily, Metric

from orchestrator.client.reports import members
from orchestrator.db import monitoring, reports, webhooks
from orchestrator.db.pool import Pool

_QUEUES = (
    ("queued", "jobs_queued", "Jobs that wait."),
    ("backing_off", "jobs_backing_off", "Queued jobs that wait to be tried again."),
    ("running", "jobs_running", "Jobs that a worker holds."),
    ("oldest_age", "oldest_queued_age_seconds", "How long the oldest due job has waited."),
)
_BUDGETS = (
    ("daily_budget", "provider_daily_budget_usd", "The provider's daily budget."),
    ("reserved", "provider_reserved_usd", "What running attempts hold of that budget."),
)
_WEBHOOKS = (
    ("pending", "webhook_deliveries_pending", "Deliveries that are still to be made."),
    ("given_up", "webhook_deliveries_given_up", "Deliveries that were given up this week."),
    ("down", "webhook_down", "Whether the endpoint gets only probes."),
)
_MEMBER_STATES = ("up", "busy", "down")
_BREAKER_STATES = ("closed", "open", "probing", "paused")


def read(pool: Pool) -> list[Metric]:
    budgets = {budget.provider: budget for budget in pool.run(reports.budgets())}
    fleet = [*_members(pool, budgets), *_workers(pool)]
    return [*_queues(pool), *fleet, *_money(pool, budgets), *_webhooks(pool)]


def gauge(name: str, what: str, value: float) -> Metric:
    return GaugeMetricFamily(f"orchestrator_{name}", what, value)


def _queues(pool: Pool) -> Iterator[Metric]:
    queues = pool.run(monitoring.queues())
    for column, name, what in _QUEUES:
        yield _gauges(name, what, ["route"], ((q["route"], q[column]) for q in queues))


def _members(pool: Pool, budgets: dict[str, reports.Budget]) -> Iterator[Metric]:
    states = members(pool, budgets)
    labels = ["route", "provider", "model"]
    yield _by_state("members", "Members in each state.", labels, _MEMBER_STATES, states)
    breakers = pool.run(reports.breakers())
    yield _by_state("breakers", "Breakers in each state.", labels[1:], _BREAKER_STATES, breakers)


def _workers(pool: Pool) -> Iterator[Metric]:
    workers = pool.run(reports.workers())
    yield gauge("workers", "Workers heard from in the last minute.", len(workers))
    capacity = sum(worker["concurrency"] for worker in workers)
    yield gauge("workers_capacity_jobs", "The jobs that they can hold at once.", capacity)


def _money(pool: Pool, budgets: dict[str, reports.Budget]) -> Iterator[Metric]:
    spent = ((row["provider"], row["spent"]) for row in pool.run(monitoring.spending()))
    yield _gauges("provider_spent_today_usd", "Spent since midnight UTC.", ["provider"], spent)
    for field, name, what in _BUDGETS:
        rows = ((provider, getattr(budget, field)) for provider, budget in budgets.items())
        yield _gauges(name, what, ["provider"], rows)


def _webhooks(pool: Pool) -> Iterator[Metric]:
    states = pool.run(webhooks.states())
    for field, name, what in _WEBHOOKS:
        yield _gauges(name, what, ["webhook"], ((s.name, getattr(s, field)) for s in states))


def _by_state(
    name: str, what: str, labels: list[str], states: Sequence[str], things: list[Any]
) -> Metric:
    """With zeros for the other states, so that no series comes and goes."""
    counts = Counter((tuple(thing[label] for label in labels), thing["state"]) for thing in things)
    keys = dict.fromkeys(key for key, _ in counts)
    rows = ((*key, state, counts[key, state]) for key in keys for state in states)
    return _gauges(name, what, [*labels, "state"], rows)


def _gauges(name: str, what: str, labels: list[str], rows: Iterable[Sequence[Any]]) -> Metric:
    """Each row is the labels' values, and then the gauge's."""
    family = GaugeMetricFamily(f"orchestrator_{name}", what, labels=labels)
    for *values, value in rows:
        family.add_metric(values, float(value))
    return family
