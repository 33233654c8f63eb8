"""Health checks, and metrics for Prometheus."""

import asyncio
from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from typing import Any

from fastapi import APIRouter, FastAPI, Request, Response
from fastapi.routing import APIRoute
from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.core import Metric

from orchestrator import probes
from orchestrator.client.access import digest
from orchestrator.domain.errors import DatabaseError, OrchestratorError
from orchestrator.server import errors, fleet_metrics
from orchestrator.server.callers import Admin
from orchestrator.server.measuring import Measuring
from orchestrator.settings import Settings

_TEXT_FORMAT = "text/plain; version=0.0.4; charset=utf-8"


class _Monitor:
    def __init__(self, settings: Settings) -> None:
        self.readiness = probes.Probe(settings, lambda pool: None)
        self.fleet = probes.Probe(settings, fleet_metrics.read)
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        # Digests of the Authorization headers whose last scrape was let in.
        self.scrapers: set[bytes] = set()

    def response(self, fleet: list[Metric] | None) -> Response:
        is_up = fleet_metrics.gauge(
            "database_up", "Whether this scrape could read the database.", fleet is not None
        )
        metrics = _Collected([is_up, *(fleet or ()), *self.registry.collect()])
        return Response(generate_latest(metrics), media_type=_TEXT_FORMAT)


@dataclass
class _Collected:
    metrics: list[Metric]

    def collect(self) -> list[Metric]:
        return self.metrics


class _OutlastsOutages(APIRoute):
    """Keys are in the database too. Without it, those that last passed still get an answer."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        checked = super().get_route_handler()

        async def handle(request: Request) -> Response:
            monitor, scraper = _monitor(request), _scraper(request)
            try:
                return await _in_time(checked(request))
            except errors.HttpError:
                monitor.scrapers.discard(scraper)
                raise
            except OrchestratorError as error:
                if scraper not in monitor.scrapers:
                    raise
                errors.log.warning("a scrape lacks the database", extra={"error": str(error)})
                return monitor.response(None)

        return handle


router = APIRouter(tags=["Monitoring"])
_metrics = APIRouter(tags=["Monitoring"], route_class=_OutlastsOutages)


def install(app: FastAPI) -> None:
    monitor = app.state.monitor = _Monitor(app.state.client._client._backend.settings)
    app.add_middleware(Measuring, service=app, registry=monitor.registry)
    app.include_router(router)
    app.include_router(_metrics, responses=errors.DOCUMENTED)


@router.get("/healthz")
async def is_alive() -> dict[str, str]:
    """Whether the process answers. It asks nothing of the database."""
    return {"status": "ok"}


@router.get("/readyz", responses={503: errors.DOCUMENTED["5XX"]})
async def is_ready(request: Request) -> dict[str, str]:
    """Whether the database answers, and has the schema that this version needs."""
    await _in_time(_answer(_monitor(request).readiness))
    return {"status": "ok"}


@_metrics.get("/metrics", response_class=Response, responses={200: {"content": {"text/plain": {}}}})
async def get_metrics(caller: Admin) -> Response:
    """In Prometheus's text format. It needs an admin's key."""
    monitor = _monitor(caller.request)
    monitor.scrapers.add(_scraper(caller.request))
    return monitor.response(await _answer(monitor.fleet))


def _monitor(request: Request) -> _Monitor:
    monitor: _Monitor = request.app.state.monitor
    return monitor


def _scraper(request: Request) -> bytes:
    return digest(request.headers.get("authorization", ""))


async def _answer(probe: probes.Probe[probes.T]) -> probes.T:
    return await asyncio.wrap_future(probe.start())


async def _in_time(work: Coroutine[Any, Any, probes.T]) -> probes.T:
    try:
        return await asyncio.wait_for(work, probes.PATIENCE)
    except TimeoutError:
        raise DatabaseError(f"PostgreSQL gave no answer within {probes.PATIENCE:g} s") from None
