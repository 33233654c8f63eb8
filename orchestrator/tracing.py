"""OpenTelemetry, where the application or the environment asks for it. Else none is imported."""

import os
import sys
from contextvars import ContextVar

from orchestrator.domain.errors import ConfigError

# The `traceparent` of the attempt that this task makes, for the calls to its provider.
of_attempt: ContextVar[str | None] = ContextVar("traceparent", default=None)


def current_traceparent() -> str | None:
    """The current span, in the W3C's form."""
    if "opentelemetry.trace" not in sys.modules:
        return None
    from opentelemetry.trace import get_current_span

    span = get_current_span().get_span_context()
    if not span.is_valid:
        return None
    return f"00-{span.trace_id:032x}-{span.span_id:016x}-{span.trace_flags:02x}"


def has_provider() -> bool:
    if "opentelemetry.trace" not in sys.modules:
        return False
    from opentelemetry import trace

    unset = (trace.ProxyTracerProvider, trace.NoOpTracerProvider)
    return not isinstance(trace.get_tracer_provider(), unset)


def export_if_asked(service_name: str) -> None:
    """For a command: send spans where the OTEL_* variables say, and the last ones at exit."""
    if has_provider() or not _is_asked():
        return
    try:
        from opentelemetry import trace
        from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
        from opentelemetry.sdk.resources import SERVICE_NAME, Resource
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.export import BatchSpanProcessor
    except ImportError:
        raise ConfigError(
            "an OTLP endpoint is set, and sending traces needs the extra `tracing`: "
            "pip install '.[tracing]', or set OTEL_TRACES_EXPORTER=none"
        ) from None
    resource = Resource.create()
    if str(resource.attributes[SERVICE_NAME]).startswith("unknown_service"):
        resource = resource.merge(Resource({SERVICE_NAME: service_name}))
    provider = TracerProvider(resource=resource, shutdown_on_exit=True)
    provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
    trace.set_tracer_provider(provider)


def _is_asked() -> bool:
    """Raises where what is asked cannot be done."""
    endpoint = _otlp_setting("ENDPOINT")
    exporters = (os.environ.get("OTEL_TRACES_EXPORTER") or "otlp").lower()
    is_off = os.environ.get("OTEL_SDK_DISABLED", "").lower() == "true" or "otlp" not in exporters
    if is_off or not endpoint:
        return False
    if _otlp_setting("PROTOCOL") not in (None, "http/protobuf"):
        raise ConfigError(
            "traces are sent only over HTTP: set OTEL_EXPORTER_OTLP_PROTOCOL=http/protobuf, and "
            "the endpoint to the collector's HTTP port (usually 4318)"
        )
    if not endpoint.lower().startswith(("http://", "https://")):
        raise ConfigError("OTEL_EXPORTER_OTLP_ENDPOINT must start with http:// or https://")
    return True


def _otlp_setting(name: str) -> str | None:
    names = (f"OTEL_EXPORTER_OTLP_TRACES_{name}", f"OTEL_EXPORTER_OTLP_{name}")
    return next(filter(None, map(os.environ.get, names)), None)
