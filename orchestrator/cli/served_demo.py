"""The demo, left running behind the dashboard with a little simulated traffic."""

import asyncio
import math
import os
import random
import sys
import threading
import time
import webbrowser
from contextlib import ExitStack, suppress
from pathlib import Path

from orchestrator.cli import demo
from orchestrator.client.asynchronous import AsyncClient
from orchestrator.db import upkeep
from orchestrator.domain.errors import Refused
from orchestrator.domain.request import JobRequest
from orchestrator.server import create_app
from orchestrator.server.dashboard.sessions import one_use_link
from orchestrator.server.serving import Service
from orchestrator.testing import Reply, Sandbox
from orchestrator.testing.replies import ReceivedCall

ROUTES = (
    demo.ROUTES.replace('/backup/v1"', '/backup/v1"\ndaily_budget = 50')
    + """retention = "6h"

[providers.writer]
kind = "openai"
base_url = "{simulator}/writer/v1"

[routes.text]
kind = "text"
retention = "6h"
members = [{ provider = "writer", model = "simulated", cost = 0.002 }]
"""
)
OWNERS = ("acme", "globex", "initech")
WEATHERS = ("in mist", "after rain", "under snow", "in high summer", "in autumn")
# In seconds: the load rises and falls, and `primary` has an outage now and then.
TICK, WAVE, OUTAGE_EVERY, OUTAGE_LASTS = 2, 330, 420, 45


def serve_demo(out: Path, port: int) -> None:
    with ExitStack() as stack:
        sandbox = stack.enter_context(demo.running_system(out))
        client = AsyncClient(sandbox.database_url, sandbox.storage_url)
        stack.callback(lambda: asyncio.run(client.close()))
        service = Service(create_app(client), port=port)  # First, in case the port is taken.
        demo.tell_story(sandbox, out)
        sandbox.apply(ROUTES)
        url = stack.enter_context(service.in_background())
        with suppress(KeyboardInterrupt):
            _invite(sandbox, url)
            _keep_busy(sandbox)


def _invite(sandbox: Sandbox, url: str) -> None:
    key = sandbox.client.create_key(admin=True, name="demo")
    print("\nSimulated jobs keep coming, and `primary` breaks now and then.")
    print(f"Dashboard: {url}/dashboard/\nAdmin key: {key.secret}")
    print("Ctrl-C stops it, and deletes its database.", flush=True)
    if _has_browser():
        link = one_use_link(sandbox.client._backend, key.id, "/?span=15m")
        # Some browsers are waited for until they close.
        threading.Thread(target=webbrowser.open, args=[url + link], daemon=True).start()


def _has_browser() -> bool:
    """Without a screen, `webbrowser` would start a text browser over the story."""
    named = any(map(os.environ.get, ("BROWSER", "DISPLAY", "WAYLAND_DISPLAY")))
    return sys.stdout.isatty() and (named or sys.platform == "darwin")


def _keep_busy(sandbox: Sandbox) -> None:
    providers = list(map(sandbox.simulator.provider, ("primary", "backup", "writer")))
    primary, backup, writer = providers
    backup.always(_answer)
    writer.always(_answer)
    outage = Reply.error(503, message="simulated outage", delay=0.2)
    started = time.monotonic()
    while True:
        age = time.monotonic() - started
        primary.always(outage if age % OUTAGE_EVERY > OUTAGE_EVERY - OUTAGE_LASTS else _answer)
        jobs = round(random.uniform(0.5, 1.5) * (2.5 + 1.5 * math.sin(age / WAVE * math.tau)))
        with suppress(Refused):  # The visitor may have set a limit.
            sandbox.client.enqueue_many(_request() for _ in range(jobs))
        sandbox.client._backend.run(upkeep.count_minutes())
        for provider in providers:
            provider.calls.clear()  # The simulator would keep each one.
        time.sleep(TICK)


def _request() -> JobRequest:
    scene = f"{random.choice(demo.PROMPTS)}, {random.choice(WEATHERS)}"
    owner = random.choice(OWNERS)
    if random.random() < 0.2:
        return {"prompt": f"Write a caption for {scene}", "route": "text", "owner": owner}
    return {"prompt": scene, "route": "image", "owner": owner, "size": "512x512"}


def _answer(call: ReceivedCall) -> Reply:
    if random.random() < 0.03:
        return Reply.error(400, "content_policy_violation", "simulated refusal", delay=0.4)
    return Reply(delay=random.lognormvariate(0.5, 0.4))
