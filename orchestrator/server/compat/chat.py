"""OpenAI's chat completions."""

from collections.abc import AsyncIterator
from typing import Any, ClassVar, Literal

from fastapi import APIRouter, Response
from fastapi.responses import StreamingResponse
from pydantic import Field, JsonValue
from pydantic_core import to_json

from orchestrator.domain.errors import OrchestratorError
from orchestrator.domain.event import Event
from orchestrator.domain.generation import CUT_OFF, Generation, Record
from orchestrator.server import bodies
from orchestrator.server.callers import Keyed
from orchestrator.server.compat.exchange import Exchange
from orchestrator.server.compat.fields import Fields
from orchestrator.server.compat.messages import Message, as_request
from orchestrator.server.compat.models import route_for
from orchestrator.server.errors import HttpError, invalid, translated

_UNBUFFERED = {"cache-control": "no-store", "x-accel-buffering": "no"}

router = APIRouter(tags=["OpenAI"])


class StreamOptions(bodies.Body):
    include_usage: bool | None = None
    include_obfuscation: Literal[False] | None = None


class Chat(Fields):
    defaults: ClassVar = {
        "top_p": 1,
        "frequency_penalty": 0,
        "presence_penalty": 0,
        "logprobs": False,
        "response_format": {"type": "text"},
        "modalities": ["text"],
        "service_tier": "auto",
        "tool_choice": "none",
        "parallel_tool_calls": True,
        "store": False,
    }
    unsupported = (
        *("tools", "tool_choice", "functions", "function_call", "logprobs", "top_logprobs"),
        *("audio", "modalities", "system", "history"),
    )

    messages: list[Message] = Field(min_length=1, max_length=10_000)
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    temperature: float | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    metadata: dict[str, JsonValue] | None = None


class Usage(Record):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int


class Reply(Record):
    content: str
    role: Literal["assistant"] = "assistant"


class Choice(Record):
    index: int
    message: Reply
    finish_reason: str


class Completion(Record):
    id: str
    created: int
    model: str
    choices: list[Choice]
    usage: Usage | None = None
    warnings: list[str]
    object: Literal["chat.completion"] = "chat.completion"


@router.post(
    "/chat/completions",
    response_model=Completion,
    responses={200: {"content": {"text/event-stream": {}}}},
    openapi_extra=bodies.documented(Chat, bodies.JSON),
)
async def create_chat_completion(caller: Keyed) -> Response:
    body = await bodies.read(caller.request, Chat)
    route = await route_for(caller, body.model, "text")
    if len({body.max_tokens, body.max_completion_tokens} - {None}) > 1:
        raise invalid("max_tokens", "differs from max_completion_tokens")
    most = body.max_tokens if body.max_completion_tokens is None else body.max_completion_tokens
    request = as_request(body.messages) | {
        "route": route.name,
        "params": body.params(route) | {"max_tokens": most, "temperature": body.temperature},
        "metadata": body.notes() | (body.metadata or {}),
    }
    exchange = await Exchange.begin(caller, request)
    if not body.stream:
        return exchange.response(_completion(await exchange.while_awaited(exchange.result())))
    stream = _Stream(exchange, bool(body.stream_options and body.stream_options.include_usage))
    first = await exchange.while_awaited(stream.first_text())
    headers = exchange.headers | _UNBUFFERED
    return StreamingResponse(stream.chunks(first), headers=headers, media_type="text/event-stream")


class _Stream:
    def __init__(self, exchange: Exchange, with_usage: bool) -> None:
        self._exchange = exchange
        self._with_usage = with_usage
        self._events = exchange.caller.client.events(exchange.job.id)
        self._head = _head(exchange.job) | {"object": "chat.completion.chunk"}
        self._begun: set[int] = set()

    async def first_text(self) -> Event:
        """Until then nothing is sent, so that a failover goes unseen and a failure has a status."""
        while (event := await anext(self._events)).type != "text":
            if event.job:
                self._exchange.succeeded(event.job)
        return event

    async def chunks(self, first: Event) -> AsyncIterator[bytes]:
        yield self._text(first)
        await self._exchange.keep_to(first.attempt)
        try:
            async for event in self._events:
                if event.type == "text":
                    yield self._text(event)
                elif event.job and event.job.status == "succeeded":
                    yield self._ending(self._exchange.succeeded(event.job))
                elif event.job or event.type == "restart":
                    raise await self._interruption()
        except (HttpError, OrchestratorError) as error:
            yield _frame(translated(error).body)

    def _text(self, event: Event) -> bytes:
        role = {} if event.index in self._begun else {"role": "assistant"}
        self._begun.add(event.index)
        return self._chunk(event.index, role | {"content": event.text}, None)

    def _ending(self, job: Generation) -> bytes:
        ends = [self._chunk(index, {}, _finish_reason(job)) for index in range(len(job.outputs))]
        if self._with_usage and (usage := _usage(job)):
            ends.append(_frame(self._head | {"choices": [], "usage": usage}))
        return b"".join([*ends, b"data: [DONE]\n\n"])

    def _chunk(self, index: int, delta: dict[str, str], finish_reason: str | None) -> bytes:
        choice = {"index": index, "delta": delta, "finish_reason": finish_reason}
        return _frame(self._head | {"choices": [choice]})

    async def _interruption(self) -> HttpError:
        """The protocol cannot take text back."""
        if not self._exchange.given_key:  # Its attempt may have failed before it was made the last.
            await self._exchange.caller.client.cancel(self._exchange.job.id)
        return HttpError(502, "interrupted", "the job broke off part way; discard the text so far")


def _completion(job: Generation) -> Completion:
    choices = [
        Choice(
            index=index, message=Reply(content=output.text or ""), finish_reason=_finish_reason(job)
        )
        for index, output in enumerate(job.outputs)
    ]
    return Completion(**_head(job), choices=choices, usage=_usage(job), warnings=job.warnings)


def _head(job: Generation) -> dict[str, Any]:
    return {"id": job.id, "created": int(job.created_at.timestamp()), "model": job.route}


def _finish_reason(job: Generation) -> str:
    return "length" if CUT_OFF in job.warnings else "stop"


def _usage(job: Generation) -> Usage | None:
    taken, made = job.attempts[-1].input_tokens, job.attempts[-1].output_tokens
    if taken is None or made is None:
        return None
    return Usage(prompt_tokens=taken, completion_tokens=made, total_tokens=taken + made)


def _frame(value: object) -> bytes:
    return b"data: %s\n\n" % to_json(value)
