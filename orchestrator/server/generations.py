"""Creates jobs, reads them and acts on them."""

import re
from typing import Annotated, Any, Literal, cast

from fastapi import APIRouter, Header, Path, Query, Response
from pydantic import AwareDatetime, Field, JsonValue

from orchestrator.db import jobs
from orchestrator.domain.accounts import Erased
from orchestrator.domain.errors import NotFound, WaitTimeout
from orchestrator.domain.generation import Generation, Record, Status
from orchestrator.domain.ids import Scope, checked_id, scope
from orchestrator.domain.request import MAX_INPUTS, JobRequest, Priority
from orchestrator.server import bodies
from orchestrator.server.callers import Caller, Keyed, ask
from orchestrator.server.errors import HttpError, invalid
from orchestrator.server.views import SeenGeneration, json_response, seen_by

USUAL_WAIT, LONGEST_WAIT = 60, 600
MAX_PAGE, PAGE_BYTES = 100, 4_000_000
_WAIT = re.compile(r'(?:^|,)\s*wait\s*(?:=\s*"?(\d{1,9}(?:\.\d+)?)"?\s*)?(?:[;,]|$)', re.IGNORECASE)

JobId = Annotated[str, Path(alias="id", json_schema_extra={"format": "uuid"})]
IdempotencyKey = Annotated[
    str | None,
    Header(min_length=1, max_length=256, description="A repeat returns the original job."),
]
Prefer = Annotated[
    str,
    Header(
        description=f"`wait=SECONDS` holds the answer until the job ends: at most {LONGEST_WAIT}."
    ),
]

router = APIRouter(prefix="/generations", tags=["Generations"])


class EarlierMessage(bodies.Body):
    role: Literal["user", "assistant"]
    content: str
    inputs: int | None = None


class NewGeneration(bodies.Body):
    repeated = ("inputs",)
    nested = ("history", "params", "metadata")

    prompt: str
    route: str | None = None
    owner: str | None = Field(default=None, description="Only with an admin's key.")
    priority: Priority | None = Field(default=None, description="Only with an admin's key.")
    key: str | None = Field(default=None, description="The same as `Idempotency-Key`.")
    start_at: AwareDatetime | None = None
    inputs: list[bodies.Image] | None = Field(default=None, max_length=MAX_INPUTS)
    mask: bodies.Image | None = None
    size: str | None = None
    n: int | None = None
    seed: int | None = None
    negative_prompt: str | None = None
    system: str | None = None
    history: list[EarlierMessage] | None = Field(default=None, fail_fast=True)
    max_tokens: int | None = None
    temperature: float | None = None
    params: dict[str, JsonValue] | None = None
    metadata: dict[str, JsonValue] | None = None


class Page(Record):
    data: list[SeenGeneration]
    next_cursor: str | None


@router.post(
    "",
    status_code=201,
    response_model=SeenGeneration,
    openapi_extra=bodies.documented(NewGeneration, bodies.JSON, bodies.FORM),
)
async def create_generation(
    caller: Keyed, idempotency_key: IdempotencyKey = None, prefer: Prefer = ""
) -> Response:
    body = await bodies.read(caller.request, NewGeneration, or_form=True)
    [job] = await caller.client.enqueue_many([_request(caller, body, idempotency_key)])
    return _created(caller, await _awaited(caller, job, prefer))


@router.get("", response_model=Page)
async def list_generations(
    caller: Keyed,
    status: Status | None = None,
    owner: str | None = None,
    limit: Annotated[int, Query(ge=1, le=MAX_PAGE)] = 50,
    cursor: Annotated[str | None, Query(description="The last page's `next_cursor`.")] = None,
) -> Response:
    """The newest first."""
    query = caller.request.query_params
    for name in query:
        if name not in ("status", "owner", "limit", "cursor") or len(query.getlist(name)) > 1:
            raise invalid(
                name[:200], "is not taken; give status, owner, limit or cursor, each once"
            )
    try:
        before = None if cursor is None else checked_id(cursor)
    except NotFound:
        raise invalid("cursor", "must be a page's next_cursor") from None
    whose = scope(_chosen_owner(caller, owner))
    found, more = await ask(caller.client, jobs.page(status, whose, before, limit, PAGE_BYTES))
    seen = [seen_by(caller, job) for job in found]
    return json_response(Page(data=seen, next_cursor=seen[-1].id if more else None))


@router.get("/{id}", response_model=SeenGeneration)
async def get_generation(caller: Keyed, job_id: JobId, prefer: Prefer = "") -> Response:
    job = await caller.client.get(job_id, owner=caller.scope)
    return json_response(seen_by(caller, await _awaited(caller, job, prefer)))


@router.post("/{id}/cancel", response_model=SeenGeneration)
async def cancel_generation(caller: Keyed, job_id: JobId) -> Response:
    """Gives the job as it now stands: it may have finished first."""
    return json_response(seen_by(caller, await caller.client.cancel(job_id, owner=caller.scope)))


@router.post("/{id}/retry", status_code=201, response_model=SeenGeneration)
async def retry_generation(caller: Keyed, job_id: JobId, prefer: Prefer = "") -> Response:
    """Gives a new job made from a failed or cancelled one. A repeat gives the same."""
    job = await caller.client.retry(job_id, owner=caller.scope)
    return _created(caller, await _awaited(caller, job, prefer))


@router.delete("/{id}")
async def delete_generation(caller: Keyed, job_id: JobId) -> Erased:
    """Cancels the job, and erases it with its inputs and outputs."""
    return await caller.client.erase(job_id, owner=caller.scope)


def _request(caller: Caller, body: NewGeneration, header_key: str | None) -> JobRequest:
    if body.priority not in (None, "normal") and not caller.is_admin:
        raise HttpError(403, "forbidden", "only an admin's key sets priority", param="priority")
    if header_key and body.key not in (None, header_key):
        raise invalid("key", "differs from the Idempotency-Key")
    fields: dict[str, Any] = body.model_dump(exclude_none=True, exclude={"inputs", "mask"})
    fields |= {"inputs": body.inputs, "mask": body.mask, "key": header_key or body.key}
    if isinstance(owner := _chosen_owner(caller, body.owner), str):
        fields["owner"] = owner
    return cast(JobRequest, fields)


def _chosen_owner(caller: Caller, named: str | None) -> Scope:
    if named not in (None, caller.scope) and not caller.is_admin:
        raise HttpError(403, "forbidden", "only an admin's key names an owner", param="owner")
    return caller.scope if named is None else named


async def _awaited(caller: Caller, job: Generation, prefer: str) -> Generation:
    asked = _WAIT.search(prefer)
    if job.finished or not asked:
        return job
    seconds = min(float(asked[1] or USUAL_WAIT), LONGEST_WAIT)
    try:
        return await caller.unless_gone(caller.client.wait(job.id, seconds))
    except WaitTimeout:
        return await caller.client.get(job.id)


def _created(caller: Caller, job: Generation) -> Response:
    location = caller.path_to(f"/v1/generations/{job.id}")
    return json_response(seen_by(caller, job), 201, location=location)
