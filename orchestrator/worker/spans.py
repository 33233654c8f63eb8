"""A span for each attempt, in the trace of whoever enqueued the job."""

from functools import partial

from opentelemetry import context, trace
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from orchestrator import tracing
from orchestrator.domain.lease import Lease, Settlement, Work
from orchestrator.routing.snapshot import Snapshot
from orchestrator.worker.observer import OnEnd


class Spans:
    def __init__(self) -> None:
        self._tracer = trace.get_tracer("orchestrator")

    def begin(self, lease: Lease, snapshot: Snapshot, work: Work | None) -> OnEnd:
        given = {"traceparent": work.traceparent} if work and work.traceparent else {}
        # From an empty context: the span or baggage under which the worker runs is not the job's.
        parent = TraceContextTextMapPropagator().extract(given, context.Context())
        attributes: dict[str, str | int] = {
            "orchestrator.job.id": lease.id,
            "orchestrator.route": snapshot.route,
            "orchestrator.provider": lease.provider,
            "orchestrator.model": snapshot.members[lease.member].model,
            "orchestrator.attempt": lease.attempt,
        }
        name = f"attempt {snapshot.route}"
        span = self._tracer.start_span(name, parent, trace.SpanKind.CONSUMER, attributes)
        # Both last as long as the attempt's task.
        context.attach(trace.set_span_in_context(span, parent))
        tracing.of_attempt.set(tracing.current_traceparent())
        return partial(_end, span)


def _end(span: trace.Span, outcome: str, recorded: Settlement | None) -> None:
    span.set_attribute("orchestrator.outcome", outcome)
    if recorded and recorded.attempt_error:  # Not its message, which may quote the prompt.
        span.set_attribute("error.type", recorded.attempt_error.code)
        span.set_status(trace.StatusCode.ERROR)
    span.end()
