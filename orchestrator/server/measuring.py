"""Times each request, and keeps what callers wrote out of its span."""

import time
from contextlib import AbstractContextManager, nullcontext
from http import HTTPMethod

from fastapi import FastAPI
from fastapi.routing import iter_route_contexts
from fastapi.telemetry import TelemetryConfig
from opentelemetry import trace
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator
from prometheus_client import CollectorRegistry, Histogram
from starlette.types import ASGIApp, Message, Receive, Scope, Send

# FastAPI makes each request's span. Its log records would quote exceptions, and so prompts.
TELEMETRY: TelemetryConfig = {
    "logs": False,
    "operation_spans": False,
    "exclude": lambda scope: scope["path"].endswith(("/healthz", "/readyz", "/metrics")),
}
# A request may wait for its job.
_BUCKETS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1, 2.5, 10, 30, 120, 600)
_METHODS = frozenset(HTTPMethod)


class Measuring:
    """Middleware. It is made at the first request, when `service` has all of its routes."""

    def __init__(self, app: ASGIApp, service: FastAPI, registry: CollectorRegistry) -> None:
        self._app = app
        self._templates = {
            id(route.original_route): route.path_format
            for route in iter_route_contexts(service.routes)
        }
        self._durations = Histogram(
            "orchestrator_http_request_duration_seconds",
            "From a request until its answer begins.",
            ["method", "route", "status"],
            buckets=_BUCKETS,
            registry=registry,
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        began, span, answered = time.perf_counter(), trace.get_current_span(), False

        async def noting_send(message: Message) -> None:
            nonlocal answered
            if message["type"] == "http.response.start":
                answered = True
                self._note(scope, span, message["status"], began)
            await send(message)

        try:
            with _callers_span(scope, span.get_span_context()):
                await self._app(scope, receive, noting_send)
        finally:
            if not answered:
                self._note(scope, span, 500, began)

    def _note(self, scope: Scope, span: trace.Span, status: int, began: float) -> None:
        route = self._templates.get(id(scope.get("route"))) or "unmatched"
        method = scope["method"] if scope["method"] in _METHODS else "other"
        self._durations.labels(method, route, status).observe(time.perf_counter() - began)
        # Here, as the span may be that of an application in which this one is mounted.
        if span.is_recording():
            span.set_attribute("url.path", route)  # A signed link's path is a credential.
            if scope["query_string"]:
                span.set_attribute("url.query", "REDACTED")


def _callers_span(scope: Scope, current: trace.SpanContext) -> AbstractContextManager[object]:
    """A server that makes no spans itself still passes its caller's on to the job."""
    if current.is_valid and not current.is_remote:
        return nullcontext()
    for name, value in scope["headers"]:
        if name == b"traceparent":
            given = {"traceparent": value.decode("latin-1")}
            context = TraceContextTextMapPropagator().extract(given)
            return trace.use_span(trace.get_current_span(context))
    # A request can inherit the context of the one before it on its connection.
    return trace.use_span(trace.INVALID_SPAN) if current.is_valid else nullcontext()
