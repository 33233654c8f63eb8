"""A job as a story: where it went, why, and what it cost."""

from collections.abc import Iterator
from datetime import datetime

from orchestrator.cli.output import one_line, printable
from orchestrator.domain import costs
from orchestrator.domain.generation import Attempt, Generation, Output
from orchestrator.domain.words import counted, duration

_LABEL = 12
_MESSAGES = 10


def timeline(job: Generation, waiting_for: str | None, retry: Generation | None = None) -> str:
    sections = [_request(job), _events(job, waiting_for), _results(job, retry)]
    blocks = ["\n".join(f"{label:{_LABEL}}{text}" for label, text in lines) for lines in sections]
    return printable("\n\n".join(blocks))


def _request(job: Generation) -> Iterator[tuple[str, str]]:
    yield "Job", job.id
    yield "Status", job.status
    yield "Route", f"{job.route} (owner {one_line(job.owner)}, {job.priority} priority)"
    if job.key:
        yield "Key", one_line(job.key)
    params = dict(job.params)
    history = params.pop("history", [])
    if history[:-_MESSAGES]:
        yield "History", f"{counted(len(history) - _MESSAGES, 'earlier message')}, then:"
    for message in history[-_MESSAGES:]:
        yield message["role"].title(), one_line(message["content"], 200)
    yield "Prompt", one_line(job.prompt, 1000)
    for label, values in (("Parameters", params), ("Metadata", job.metadata)):
        if values:
            yield label, one_line(", ".join(f"{k}={v}" for k, v in values.items()), 1000)
    if job.inputs:
        sizes = ", ".join(f"{image.width}x{image.height}" for image in job.inputs)
        yield "Inputs", sizes + (", with a mask" if job.mask else "")


def _events(job: Generation, waiting_for: str | None) -> Iterator[tuple[str, str]]:
    def since_start(moment: datetime) -> str:
        return f"+{duration((moment - job.created_at).total_seconds())}"

    yield "Enqueued", f"{job.created_at.astimezone():%Y-%m-%d %H:%M:%S %Z}"
    if job.start_at:
        yield "Scheduled", f"{job.start_at.astimezone():%Y-%m-%d %H:%M:%S %Z}"
    for attempt in job.attempts:
        yield since_start(attempt.started_at), _headline(attempt)
        yield "", f"  why:   {attempt.reason}"
        if attempt.error:
            yield "", f"  error: {attempt.error}"
        yield "", f"  cost:  {costs.describe_attempt(attempt)}"
        request = f", provider's request {attempt.request_id}" if attempt.request_id else ""
        yield "", f"  on:    worker {attempt.worker}{request}"
    if waiting_for:
        yield "Waiting", waiting_for
    if job.finished_at:
        yield since_start(job.finished_at), job.status + (f" ({job.error})" if job.error else "")


def _headline(attempt: Attempt) -> str:
    line = f"attempt {attempt.number} at {attempt.provider}/{attempt.model}: {attempt.outcome}"
    if attempt.latency_ms is not None:
        line += f" after {duration(attempt.latency_ms / 1000)}"
    if attempt.repeats > 1:
        line += f", {attempt.repeats} times"
    return line + ("" if attempt.counted else " (not counted against max_failover)")


def _results(job: Generation, retry: Generation | None) -> Iterator[tuple[str, str]]:
    yield "Cost", costs.describe_total(costs.total_of(job.attempts))
    for warning in job.warnings:
        yield "Warning", warning
    for output in job.outputs:
        yield "Output", _output(output)
    if retry:
        yield "Retried as", f"{retry.id} ({retry.status})"


def _output(output: Output) -> str:
    if output.text is not None:
        return output.text.replace("\n", "\n" + " " * _LABEL)
    size = f"{(output.size_bytes or 0) / 1000:,.0f} kB"
    return f"{output.width}x{output.height} {output.mime_type}, {size}, {output.key}"
