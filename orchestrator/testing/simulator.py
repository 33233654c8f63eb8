"""Scriptable providers of every kind, over real HTTP on loopback."""

import asyncio
import re
import secrets
import threading
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

from aiohttp import web
from pydantic_core import to_json

from orchestrator.client.admin import parse_routes
from orchestrator.routing.routes_file import Config
from orchestrator.testing.protocol import Protocol
from orchestrator.testing.protocols import PROTOCOLS
from orchestrator.testing.replies import Gate, NamedEvent, ReceivedCall, Reply
from orchestrator.testing.simulated_provider import SimulatedProvider

DRIP_EVERY = 0.1


class Simulator:
    """A server on a thread of its own, for as long as its `with` block lasts."""

    def __init__(self) -> None:
        self.url = ""
        # The headers of each request for a published file.
        self.downloads: list[dict[str, str]] = []
        self._providers: dict[str, SimulatedProvider] = {}
        self._files: dict[str, bytes] = {}
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)

    def provider(self, name: str, kind: str | type[Protocol] | None = None) -> SimulatedProvider:
        """The provider of that name, made on first use. It is an `openai` until given a kind."""
        protocol = PROTOCOLS[kind] if isinstance(kind, str) else kind
        base_url = f"{self.url}/{name}/v1"
        if name not in self._providers:
            first = PROTOCOLS["openai"](base_url, self._publish)
            self._providers.setdefault(name, SimulatedProvider(first))
        provider = self._providers[name]
        if protocol and not isinstance(provider.protocol, protocol):
            provider.protocol = protocol(base_url, self._publish)
        return provider

    def routes(self, text: str) -> Config:
        """Read a routes file's text. Each `{simulator}/NAME/v1` in it gets its kind and models."""
        config = parse_routes(text.replace("{simulator}", self.url), Path.cwd())
        for name, entry in config.providers.items():
            ours = re.match(rf"{self.url}/([^/]+)/v1", getattr(entry, "base_url", ""))
            if not ours:
                continue
            protocol = self.provider(ours[1], PROTOCOLS.get(entry.kind)).protocol
            for route in config.routes.values():
                for member in route.members:
                    if member.provider == name:
                        protocol.models.add(member.model)
                        protocol.makes = route.kind
        return config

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
        self.downloads.append(dict(request.headers))
        data = self._files.get(request.match_info["name"])
        return web.Response(body=data, status=404 if data is None else 200)

    async def _serve_call(self, request: web.Request) -> web.StreamResponse:
        provider = self.provider(request.match_info["provider"])
        call = await _read_call(request)
        reply = provider._receive(call)
        try:
            await _passed(reply.submit_gate)
            if reply.is_spelled_out or not provider.protocol.polled:
                await _passed(reply.gate)
                await asyncio.sleep(reply.delay)
            if not reply.is_spelled_out:
                with provider._changing():
                    reply = _filled_in(reply, provider.protocol.succeed(call, reply))
            return await _answer(request, reply)
        except asyncio.CancelledError:
            with provider._changing():
                call.abandoned = True
            raise
        finally:
            call.ended_at = time.monotonic()

    def _publish(self, data: bytes) -> str:
        name = secrets.token_hex(8)
        self._files[name] = data
        return f"{self.url}/files/{name}"


async def _passed(gate: Gate | None) -> None:
    if gate:
        await asyncio.wrap_future(gate.opened)


def _filled_in(script: Reply, success: Reply) -> Reply:
    return replace(
        success,
        status=success.status if script.status == 200 else script.status,
        headers={**success.headers, **script.headers},
        stream_gate=script.stream_gate,
        drip=script.drip,
        hang_up=script.hang_up,
    )


async def _answer(request: web.Request, reply: Reply) -> web.StreamResponse:
    content_type = "application/json" if reply.events is None else "text/event-stream"
    headers = {"Content-Type": content_type, "x-request-id": f"req_{secrets.token_hex(8)}"}
    response = web.StreamResponse(status=reply.status, headers=headers | dict(reply.headers))
    if reply.events is None:
        body = to_json(reply.json) if reply.body is None else reply.body
        response.content_length = len(body)
        halves = body[: len(body) // 2], body[len(body) // 2 :]
    else:
        events = list(map(_event, reply.events))
        halves = b"".join(events[: len(events) // 2]), b"".join(events[len(events) // 2 :])
    with suppress(ConnectionError):
        if reply.hang_up != "before":
            await response.prepare(request)
            await _drip(response, halves[0], reply.drip)
            await _passed(reply.stream_gate)
        if reply.hang_up is None:
            await response.write_eof(halves[1])
        elif reply.hang_up != "quietly" and request.transport:
            request.transport.close()
    return response


async def _drip(response: web.StreamResponse, data: bytes, seconds: float) -> None:
    drops = max(round(seconds / DRIP_EVERY), 1)
    for drop in range(drops):
        await response.write(data[len(data) * drop // drops : len(data) * (drop + 1) // drops])
        if seconds:
            await asyncio.sleep(seconds / drops)


def _event(event: Any) -> bytes:
    if isinstance(event, NamedEvent):
        return b"event: %b\n%b" % (event.name.encode(), _event(event.data))
    return b"data: %b\n\n" % (event.encode() if isinstance(event, str) else to_json(event))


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
    path, query = request.match_info["path"], dict(request.query)
    return ReceivedCall(
        request.method, path, query, request.headers, fields, files, time.monotonic()
    )
