"""A job as its owner may see it: with codes, but with nothing that a provider said or charged."""

from datetime import datetime

from fastapi import Response
from pydantic import BaseModel

from orchestrator.domain.generation import Error, Generation, Outcome, Record
from orchestrator.server.callers import Caller

_PLAIN_WORDS = {
    "invalid_request": "the provider refused the request as it stands",
    "content_policy": "the provider refused the content",
    "failover_exhausted": "every attempt failed",
    "route_unavailable": "the route has no provider left",
    "queue_timeout": "the job waited too long to start",
    "deadline_exceeded": "the job's time ran out",
}


class OwnersAttempt(Record):
    number: int
    provider: str
    model: str
    outcome: Outcome
    error: Error | None
    input_tokens: int | None
    output_tokens: int | None
    started_at: datetime
    latency_ms: int | None


class OwnersGeneration(Generation):
    attempts: list[OwnersAttempt]  # type: ignore[assignment]


SeenGeneration = Generation | OwnersGeneration


def seen_by(caller: Caller, job: Generation) -> Generation:
    if caller.is_admin:
        return job
    attempts = [OwnersAttempt(**vars(each) | {"error": _bare(each.error)}) for each in job.attempts]
    # Where a warning quotes a provider, it does so after a colon.
    warnings = list(dict.fromkeys(warning.partition(": ")[0] for warning in job.warnings))
    changed = {"attempts": attempts, "warnings": warnings, "error": _bare(job.error)}
    return OwnersGeneration(**vars(job) | changed)


def json_response(body: BaseModel, status: int = 200, **headers: str) -> Response:
    names = {name.replace("_", "-"): value for name, value in headers.items()}
    return Response(
        body.model_dump_json(polymorphic_serialization=True), status, names, "application/json"
    )


def _bare(error: Error | None) -> Error | None:
    words = error and _PLAIN_WORDS.get(error.code, "the attempt failed")
    return Error(code=error.code, message=words) if error and words else None
