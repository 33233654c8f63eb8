"""Times every command, client method, endpoint and page, with 100 jobs and with a million.

The measurements themselves add about 200 jobs to each.

python -m benchmarks.wide [SCALE]
"""

import random
import sys
import tempfile
import time
from contextlib import ExitStack, chdir
from datetime import timedelta
from functools import partial
from pathlib import Path
from statistics import median

from benchmarks.crowd import HISTORY, ROUTES, System
from orchestrator.testing import Databases, Sandbox
from tests.support.dashboard import Visitor
from tests.support.samples import picture
from tests.support.served import Served

WORKING = """
[providers.live]
kind = "openai"
base_url = "{simulator}/live/v1"
[routes.image]
kind = "image"
members = [{ provider = "live", model = "m", cost = 0.01 }]
[routes.text]
kind = "text"
members = [{ provider = "live", model = "m", cost = 0.01 }]
"""
OWNER, DAY, JOBS = "owner-7", timedelta(days=1), "/v1/generations"
CHAT = {"model": "text", "messages": [{"role": "user", "content": "a fox"}]}

# An argument's name says what it is given: a `queued`, `cancelled` or `done` job, or a `key`.
CALLS = {
    "enqueue": lambda s: s.client.enqueue("a fox", route="down"),
    "enqueue with an input": lambda s: s.client.enqueue("x", route="down", inputs=[picture()]),
    "enqueue_many of 3": lambda s: s.enqueue(["other"] * 3, "down"),
    "estimate": lambda s: s.client.estimate([{"prompt": "x", "route": "down"}]),
    "get": lambda s, done: s.client.get(done.id),
    "wait": lambda s, done: s.client.wait(done.id),
    "wait_many": lambda s, done: s.client.wait_many([done]),
    "events": lambda s, done: list(s.client.events(done.id)),
    "read": lambda s, done: s.client.read(done.outputs[0]),
    "url": lambda s, done: s.client.url(done.outputs[0]),
    "list": lambda s: s.client.list(),
    "list by owner": lambda s: s.client.list(owner=OWNER),
    "list by status": lambda s: s.client.list(status="failed"),
    "waiting_for": lambda s, queued: s.client.waiting_for(queued.id),
    "place_in_line": lambda s, queued: s.client.place_in_line(queued.id),
    "cancel": lambda s, queued: s.client.cancel(queued.id),
    "retry": lambda s, cancelled: s.client.retry(cancelled.id),
    "erase": lambda s, cancelled: s.client.erase(cancelled.id),
    "erase an owner": lambda s, cancelled: s.client.erase(owner=cancelled.owner),
    "cancel_many by owner": lambda s, queued: s.client.cancel_many(owner=queued.owner),
    "cancel_many on an empty route": lambda s: s.client.cancel_many(route="text"),
    "retry_many of a day, dry": lambda s: s.client.retry_many(since=DAY, dry_run=True),
    "usage by provider": lambda s: s.client.usage(by=["provider"]),
    "usage of an owner": lambda s: s.client.usage(owner=OWNER),
    "limits": lambda s: s.client.limits(OWNER),
    "set_limits": lambda s: s.client.set_limits(OWNER, max_running=9),
    "disable_provider": lambda s: s.client.disable_provider("up"),
    "enable_provider": lambda s: s.client.enable_provider("up"),
    "reset_provider": lambda s: s.client.reset_provider("up"),
    "create_key": lambda s: s.client.create_key(owner=OWNER),
    "list_keys": lambda s: s.client.list_keys(),
    "revoke_key": lambda s, key: s.client.revoke_key(key.id),
}
COMMANDS = (
    *("--help", "init", "apply {routes} --dry-run", "apply {routes}", "migrate", "doctor"),
    *("enqueue x --route down", "generate x --route text", "worker --drain --route text"),
    *("show {queued.id}", "list", "download {done.id}", "status", "usage", "usage --by owner"),
    *("cancel {queued.id}", "retry {cancelled.id}", "erase {cancelled.id}", f"limits {OWNER}"),
    *("disable up", "enable up", "reset up", "webhooks"),
    *("keys create --admin", "keys list", "keys revoke {key.id}"),
)
READS = (
    *(JOBS, f"{JOBS}?owner={OWNER}", f"{JOBS}?status=failed", JOBS + "/{done.id}"),
    *(
        JOBS + "/{done.id}/" + rest
        for rest in ("events", "outputs/0", "outputs/0/thumbnail", "outputs/0/link")
    ),
    *("/v1/models", "/metrics", "/healthz", "/readyz", "/openapi.json"),
)
WRITES = {
    f"POST {JOBS}": {"json": {"prompt": "x", "route": "down"}},
    f"POST {JOBS}/{{queued.id}}/cancel": {},
    f"POST {JOBS}/{{cancelled.id}}/retry": {},
    f"DELETE {JOBS}/{{cancelled.id}}": {},
    "POST /v1/chat/completions": {"json": CHAT},
    "POST /v1/images/generations": {"json": {"prompt": "x", "size": "256x256"}},
    "POST /v1/images/edits": {
        "data": {"prompt": "x", "size": "256x256"},
        "files": {"image": picture()},
    },
}
PAGES = (
    *(
        "/",
        "/?span=24h",
        "/jobs",
        "/jobs?status=failed",
        f"/jobs?owner={OWNER}",
        "/jobs?route=text",
    ),
    *("/jobs?route=text&status=failed", "/jobs?route=text&status=queued"),
    *("/jobs/{done.id}", "/jobs/{queued.id}", "/providers", "/workers", "/try"),
)


class Filled(System):
    """Nine in ten of its jobs are finished, over 30 days. The rest wait on a disabled route."""

    def __init__(self, sandbox, jobs, stack):
        super().__init__(sandbox)
        owners = max(jobs // 100, 10)
        self.sql(HISTORY, {"owners": owners, "jobs": jobs * 9 // 10})
        self.enqueue((f"owner-{n % owners}" for n in range(jobs // 10)), "down")
        self.sql("VACUUM ANALYZE")
        sandbox.apply(ROUTES + WORKING)
        self.routes = Path(sandbox.storage_url + ".toml")
        self.routes.write_text((ROUTES + WORKING).replace("{simulator}", sandbox.simulator.url))
        self.done = sandbox.worker().process_one(self.client.enqueue("x", route="image").id)
        served = stack.enter_context(Served(sandbox))
        self.http, self.visitor = served.http(), stack.enter_context(Visitor(served.url))
        self.visitor.log_in(served.key())

    @property
    def queued(self):
        return self.enqueue([f"new-{random.random()}"], "down")[0]

    @property
    def cancelled(self):
        return self.client.cancel(self.queued.id)

    @property
    def key(self):
        return self.client.create_key(admin=True)

    def __getitem__(self, name):
        return getattr(self, name)


def call(work):
    names = work.__code__.co_varnames[1 : work.__code__.co_argcount]
    return lambda system: partial(work, system, *map(system.__getitem__, names))


def command(line):
    return lambda system: partial(system.command, *line.format_map(system).split())


def request(line, through="http", **content):
    def prepare(system):
        method, path = line.format_map(system).split()
        return lambda: system[through].request(method, path, **content).raise_for_status()

    return prepare


def compare(name, prepare, systems, rounds):
    def seconds(system):
        work, started = prepare(system), time.perf_counter()
        work()
        return time.perf_counter() - started

    runs = [list(map(seconds, systems)) for _ in range(rounds)]
    few, many = (median(column) * 1000 for column in zip(*runs, strict=True))
    print(f"| {name} | {few:.1f} | {many:.1f} | {many / few:.1f} |", flush=True)


def report(systems):
    print("| Milliseconds | 100 jobs | A million | Ratio |\n|---|---|---|---|")
    for name, work in CALLS.items():
        compare(name, call(work), systems, 7)
    for line in COMMANDS:
        compare(f"orchestrator {line}", command(line), systems, 3)
    for path in READS:
        compare(f"GET {path}", request(f"GET {path}"), systems, 7)
    for path in PAGES:
        compare(f"/dashboard{path}", request(f"GET {path}", "visitor"), systems, 7)
    with systems[0].sandbox.working(), systems[1].sandbox.working():
        for line, content in WRITES.items():
            compare(line, request(line, **content), systems, 7)


def main(scale):
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        stack.enter_context(chdir(folder))
        databases, systems = stack.enter_context(Databases(folder)), []
        for jobs in (100, round(1_000_000 * scale)):
            url = stack.enter_context(databases.fresh())
            systems.append(
                Filled(stack.enter_context(Sandbox(url, f"{folder}/{jobs}")), jobs, stack)
            )
        report(systems)


if __name__ == "__main__":
    main(float(sys.argv[1]) if sys.argv[1:] else 1)
