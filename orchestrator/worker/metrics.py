"""What one worker has done, for Prometheus."""

from collections.abc import Sequence
from functools import partial
from typing import Any, TypeVar
from uuid import UUID

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from orchestrator.domain import clock
from orchestrator.domain.lease import Lease, Settlement, Work
from orchestrator.providers.local.pool import Pool
from orchestrator.providers.local.slot import Slot
from orchestrator.routing.snapshot import Snapshot
from orchestrator.worker.observer import OnEnd
from orchestrator.worker.runtime import Runtime

M = TypeVar("M", Counter, Gauge, Histogram)
_CALL_BUCKETS = (0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 20, 40, 80, 160, 320, 640)
_WAIT_BUCKETS = (0.01, 0.05, 0.25, 1, 5, 15, 60, 300, 900, 3600, 14_400)
_PROCESS_STATES = ("loading", "idle", "working", "stopping", "error")


class Metrics:
    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        new, member = self._new, ["route", "provider"]
        self._attempts = new(
            Counter, "attempts", "Attempts that have ended.", [*member, "outcome", "code"]
        )
        self._calls = new(
            Histogram, "call_duration_seconds", "Time at a provider.", member, buckets=_CALL_BUCKETS
        )
        self._waits = new(
            Histogram,
            "queue_wait_seconds",
            "From a job's enqueue to its first attempt.",
            ["route"],
            buckets=_WAIT_BUCKETS,
        )
        self._finished = new(
            Counter, "jobs_finished", "Jobs that an attempt here ended.", ["route", "status"]
        )
        self._cost = new(Counter, "cost_usd", "What attempts cost.", [*member, "cost_status"])
        self._lost = new(Counter, "leases_lost", "Attempts dropped because their lease was gone.")
        self._in_flight = new(Gauge, "jobs_in_flight", "Jobs that it holds.")
        self._capacity = new(Gauge, "capacity_jobs", "Jobs that it can hold.")
        self._processes = new(
            Gauge, "model_processes", "A local model's processes.", ["provider", "state"]
        )
        self._batches = new(Counter, "model_batches", "A local model's batches.", ["provider"])
        self._requests = new(Counter, "model_requests", "Requests in those.", ["provider"])
        # By provider: the batches and requests of each slot that have been counted.
        self._counted: dict[str, dict[Slot, tuple[int, int]]] = {}

    def begin(self, lease: Lease, snapshot: Snapshot, work: Work | None) -> OnEnd:
        if lease.attempt == 1 and not lease.polled:
            enqueued_at = (UUID(lease.id).int >> 80) / 1000  # A UUIDv7 starts with its time.
            self._waits.labels(snapshot.route).observe(max(clock.timestamp() - enqueued_at, 0))
        return partial(self._end, snapshot.route, lease.provider)

    def look_at(self, runtime: Runtime) -> None:
        """On the worker's loop, so that a scrape's thread never reads what is being changed."""
        self._in_flight.set(len(runtime.jobs))
        self._capacity.set(runtime.claimer.capacity.total)
        for provider, pool in runtime.models.pools.items():
            states = [process["state"] for process in pool.report()]
            for state in _PROCESS_STATES:
                self._processes.labels(provider, state).set(states.count(state))
            self._count_batches(provider, pool)

    def _end(self, route: str, provider: str, outcome: str, recorded: Settlement | None) -> None:
        error = recorded and recorded.attempt_error
        self._attempts.labels(route, provider, outcome, error.code if error else "").inc()
        if outcome == "lease_lost":
            self._lost.inc()
        if recorded is None:
            return
        if recorded.latency_ms is not None:
            self._calls.labels(route, provider).observe(recorded.latency_ms / 1000)
        if recorded.cost:
            self._cost.labels(route, provider, recorded.cost_status).inc(float(recorded.cost))
        if recorded.status:
            self._finished.labels(route, recorded.status).inc()

    def _count_batches(self, provider: str, pool: Pool) -> None:
        """Slots come and go with their own counts, and a counter must only grow."""
        before = self._counted.get(provider, {})
        now = {slot: (slot.batches_run, slot.served) for slot in (*before, *pool.crew.slots)}
        for index, counter in enumerate((self._batches, self._requests)):
            growth = sum(now[slot][index] - before.get(slot, (0, 0))[index] for slot in now)
            counter.labels(provider).inc(growth)
        self._counted[provider] = {slot: now[slot] for slot in pool.crew.slots}

    def _new(
        self, kind: type[M], name: str, what: str, labels: Sequence[str] = (), **more: Any
    ) -> M:
        return kind(f"orchestrator_worker_{name}", what, labels, registry=self.registry, **more)
