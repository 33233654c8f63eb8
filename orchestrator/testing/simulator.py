"""Scriptable providers that speak OpenAI's protocol over real HTTP, on loopback."""

import asyncio
import secrets
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Any, Self

from aiohttp import web
from pydantic_core import to_json

from orchestrator.testing import openai_answers
from orchestrator.testing.replies import ReceivedCall, Reply

Behaviour = Reply | Callable[[ReceivedCall], Reply]


class SimulatedProvider:
    def __init__(self, base_url: str) -> None:
        self.base_url = base_url
        # When set, a call that carries it in no header gets a 401.
        self.api_key: str | None = None
        self.calls: list[ReceivedCall] = []
        self._script: deque[Behaviour] = deque()
        self._otherwise: Behaviour = Reply()
        self._changed = threading.Condition()

    def script(self, *behaviours: Behaviour) -> None:
        """Answer the next calls with these, one each."""
        self._script.extend(behaviours)

    def always(self, behaviour: Behaviour) -> None:
        """Answer like this whenever the script is empty."""
        self._otherwise = behaviour

    def wait_until(self, condition: Callable[[], object], timeout: float = 30) -> None:
        """Block until a condition on `calls` holds."""
        with self._changed:
            if not self._changed.wait_for(condition, timeout):
                raise TimeoutError(f"still waiting after {len(self.calls)} calls")

    def wait_for_calls(self, count: int, timeout: float = 30) -> None:
        self.wait_until(lambda: len(self.calls) >= count, timeout)

    def _receive(self, call: ReceivedCall) -> Reply:
        offered = {value.removeprefix("Bearer ") for value in call.headers.values()}
        if self.api_key is not None and self.api_key not in offered:
            reply = Reply.error(401, "invalid_api_key", "Incorrect API key provided")
        else:
            behaviour = self._script.popleft() if self._script else self._otherwise
            reply = behaviour(call) if callable(behaviour) else behaviour
        with self._changed:
            self.calls.append(call)
            self._changed.notify_all()
        return reply

    def _abandon(self, call: ReceivedCall) -> None:
        with self._changed:
            call.abandoned = True
            self._changed.notify_all()


class Simulator:
    """A server on a thread of its own, for as long as its `with` block lasts."""

    def __init__(self) -> None:
        self.url = ""
        self._providers: dict[str, SimulatedProvider] = {}
        self._files: dict[str, bytes] = {}
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)

    def provider(self, name: str) -> SimulatedProvider:
        """The provider of that name, made on first use."""
        return self._providers.setdefault(name, SimulatedProvider(f"{self.url}/{name}/v1"))

    def __enter__(self) -> Self:
        self._thread.start()
        self._runner = asyncio.run_coroutine_threadsafe(self._start(), self._loop).result()
        return self

    def __exit__(self, *error: object) -> None:
        asyncio.run_coroutine_threadsafe(self._runner.cleanup(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    async def _start(self) -> web.AppRunner:
        app = web.Application(client_max_size=1_200_000_000)
        app.router.add_get("/files/{name}", self._serve_file)
        app.router.add_route("*", "/{provider}/v1/{path:.*}", self._serve_call)
        runner = web.AppRunner(
            app, access_log=None, handler_cancellation=True, shutdown_timeout=0.01
        )
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", 0, backlog=4096).start()
        self.url = f"http://127.0.0.1:{runner.addresses[0][1]}"
        return runner

    async def _serve_file(self, request: web.Request) -> web.Response:
        data = self._files.get(request.match_info["name"])
        return web.Response(body=data, status=404 if data is None else 200)

    async def _serve_call(self, request: web.Request) -> web.StreamResponse:
        provider = self.provider(request.match_info["provider"])
        call = await _read_call(request)
        reply = provider._receive(call)
        try:
            if reply.gate:
                await asyncio.wrap_future(reply.gate.opened)
            if reply.delay:
                await asyncio.sleep(reply.delay)
        except asyncio.CancelledError:
            provider._abandon(call)
            raise
        return await self._answer(request, call, reply)

    async def _answer(
        self, request: web.Request, call: ReceivedCall, reply: Reply
    ) -> web.StreamResponse:
        if reply.body is not None:
            body = reply.body
        elif reply.json is not None:
            body = to_json(reply.json)
        elif call.path.endswith(openai_answers.ENDPOINTS):
            body = to_json(openai_answers.success(call, reply, self._publish))
        else:
            raise web.HTTPNotFound
        headers = {
            "Content-Type": "application/json",
            "x-request-id": f"req_{secrets.token_hex(8)}",
        }
        headers |= reply.headers
        if reply.hang_up is None:
            return web.Response(status=reply.status, body=body, headers=headers)
        response = web.StreamResponse(status=reply.status, headers=headers)
        if reply.hang_up == "midway":
            response.content_length = len(body)
            await response.prepare(request)
            await response.write(body[: len(body) // 2])
        if request.transport:
            request.transport.close()
        return response

    def _publish(self, data: bytes) -> str:
        name = secrets.token_hex(8)
        self._files[name] = data
        return f"{self.url}/files/{name}"


async def _read_call(request: web.Request) -> ReceivedCall:
    fields: dict[str, Any] = {}
    files = []
    if request.content_type == "multipart/form-data":
        for name, part in (await request.post()).items():
            if isinstance(part, web.FileField):
                files.append((name, part.content_type, part.file.read()))
            else:
                fields[name] = part
    elif request.can_read_body:
        fields = await request.json()
    path = request.match_info["path"]
    return ReceivedCall(path, dict(request.query), request.headers, fields, files, time.monotonic())
