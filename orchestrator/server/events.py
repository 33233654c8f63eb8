"""A job's events, as server-sent events."""

from collections.abc import AsyncIterator
from typing import Annotated

from fastapi import APIRouter, Header, Response
from sse_starlette import EventSourceResponse

from orchestrator.domain.errors import OrchestratorError
from orchestrator.domain.event import Event
from orchestrator.server.callers import Caller, Keyed
from orchestrator.server.errors import translated
from orchestrator.server.generations import JobId
from orchestrator.server.resumption import END, Resumption
from orchestrator.server.views import seen_by

# A reader that has stopped would have its job's news pile up here.
SEND_TIMEOUT = 60
_FIELDS = {
    "started": {"type", "attempt"},
    "restart": {"type", "attempt"},
    "progress": {"type", "attempt", "progress"},
    "text": {"type", "attempt", "index", "text"},
    "finished": {"type", "job"},
}

router = APIRouter(tags=["Generations"])


@router.get(
    "/generations/{id}/events",
    response_class=Response,
    responses={
        200: {"content": {"text/event-stream": {}}},
        204: {"description": "`Last-Event-ID` is that of the last event."},
    },
)
async def follow_generation(
    caller: Keyed, job_id: JobId, last_event_id: Annotated[str, Header()] = ""
) -> Response:
    """The events `started`, `progress`, `text`, `restart` and, last, `finished`."""
    resumption = Resumption(last_event_id)
    job = await caller.client.get(job_id, owner=caller.scope)
    if last_event_id == END:
        return Response(status_code=204)  # Which tells an EventSource not to connect again.
    return EventSourceResponse(_frames(caller, job.id, resumption), send_timeout=SEND_TIMEOUT)


async def _frames(caller: Caller, job_id: str, resumption: Resumption) -> AsyncIterator[bytes]:
    yield b"retry: 1000\n\n"
    try:
        async for heard in caller.client.events(job_id):
            for event_id, event in resumption.pass_on(heard):
                data = _data(caller, event)
                yield f"id: {event_id}\nevent: {event.type}\ndata: {data}\n\n".encode()
    except OrchestratorError as error:
        yield f"event: error\ndata: {translated(error).body.model_dump_json()}\n\n".encode()


def _data(caller: Caller, event: Event) -> str:
    if event.job:
        event = event.model_copy(update={"job": seen_by(caller, event.job)})
    return event.model_dump_json(include=_FIELDS[event.type], polymorphic_serialization=True)
