"""The soak's load: a steady mix of what backends and their users do."""

import base64
import itertools
import json
import random
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import httpx

from orchestrator.testing import Reply
from orchestrator.testing.pictures import draw_picture

ROUTES = """
[providers.steady]
kind = "openai"
base_url = "{simulator}/steady/v1"
max_concurrency = 50
daily_budget = 100000
[providers.flaky]
kind = "openai"
base_url = "{simulator}/flaky/v1"
[providers.polled]
kind = "replicate"
base_url = "{simulator}/polled/v1"

[routes.text]
kind = "text"
members = [{ provider = "steady", model = "m", cost = 0.01 },
           { provider = "flaky", model = "m", cost = 0.01 }]
[routes.image]
kind = "image"
retention = "1min"
members = [{ provider = "steady", model = "i", cost = 0.01 },
           { provider = "flaky", model = "i", cost = 0.01 }]
[routes.polled]
kind = "image"
members = [{ provider = "polled", model = "owner/name", cost = 0.01 }]

[owners.default]
max_running = 4
daily_budget = 1000

[webhooks.app]
url = "{receiver}/app"
secret_env = "SOAK_WEBHOOK_SECRET"
"""
FAILURES = (
    Reply.error(500),
    Reply.error(429, headers={"retry-after": "1"}),
    Reply(hang_up="before"),
    Reply(hang_up="midway"),
    Reply(body=b"not JSON"),
)
PICTURE = draw_picture("a fox", 512, 512)
TEXT = "The quick brown fox jumps over the lazy dog. " * 5
JOBS = "/v1/generations"
OWNERS_AT_ONCE, VISITS_OF_AN_OWNER = 20, 10
# A first rush fills the pools of threads and connections, which grow only when they must.
FIRST_RUSH = 150


class Load:
    """Each visit is one of `MIX`, by an owner who stays for a short while."""

    def __init__(self, sandbox, url):
        self.visits, self.errors = Counter(), Counter()
        self._client = sandbox.client
        self._chance = random.Random(0)
        self._http = httpx.Client(base_url=url, timeout=120, trust_env=False)
        self._admin = _bearer(self._client.create_key(admin=True))
        self._providers = [sandbox.simulator.provider(n) for n in ("steady", "flaky", "polled")]
        self._providers[0].always(self._reply)
        self._providers[1].always(self._unreliable_reply)
        self._providers[2].always(self._reply)

    def run(self, rate, stopping):
        owners, started = [], time.monotonic()
        with self._http, ThreadPoolExecutor(100) as threads:
            for count in itertools.count():
                if stopping.wait(started + (count - FIRST_RUSH) / rate - time.monotonic()):
                    return
                if count % VISITS_OF_AN_OWNER == 0:
                    owners.append(self._client.create_key(owner=f"owner-{count}"))
                    self._forget_calls()
                    if len(owners) > 3 * OWNERS_AT_ONCE:
                        threads.submit(self._visit, Load.leave, owners.pop(0))
                [visit] = self._chance.choices(list(MIX), list(MIX.values()))
                threads.submit(self._visit, visit, self._chance.choice(owners[-OWNERS_AT_ONCE:]))

    def text(self, key):
        job = self._client.enqueue("a fox", route="text", owner=key.owner)
        assert self._client.wait(job.id, 120).finished

    def waited_text(self, key):
        assert self._post(key, "text", wait=120)["finished_at"]

    def followed_text(self, key):
        assert self._events(key, self._post(key, "text"))[-1] == "finished"

    def abandoned_stream(self, key):
        self._events(key, self._post(key, "text"), most=1)

    def chat(self, key):
        body = {"model": "text", "messages": [{"role": "user", "content": "a fox"}], "stream": True}
        self._http.post("/v1/chat/completions", json=body, headers=_bearer(key)).raise_for_status()

    def image(self, key, **more):
        job = self._post(key, "image", wait=120, **more)
        if job["status"] == "succeeded":
            assert self._get(_bearer(key), f"{JOBS}/{job['id']}/outputs/0").content == PICTURE
            self._get(_bearer(key), f"{JOBS}/{job['id']}/outputs/0/link")

    def edit(self, key):
        self.image(key, inputs=[base64.b64encode(PICTURE).decode()])

    def polled(self, key):
        assert self._events(key, self._post(key, "polled"))[-1] == "finished"

    def cancel(self, key):
        job = self._post(key, self._chance.choice(["text", "polled"]))
        self._events(key, job, most=1)
        self._http.post(f"{JOBS}/{job['id']}/cancel", headers=_bearer(key)).raise_for_status()

    def browse(self, key):
        self._get(_bearer(key), JOBS)
        assert self._http.get(f"{JOBS}/{key.id}", headers=_bearer(key)).status_code == 404

    def scrape(self, key):
        self._get(self._admin, "/metrics")

    def leave(self, key):
        self._client.revoke_key(key.id)
        if self._chance.random() < 0.3:
            self._client.erase(owner=key.owner)

    def _visit(self, visit, key):
        try:
            visit(self, key)
        except Exception as error:
            self.errors[f"{visit.__name__}: {error!r}"[:200]] += 1
        self.visits[visit.__name__] += 1

    def _get(self, headers, path):
        return self._http.get(path, headers=headers).raise_for_status()

    def _post(self, key, route, wait=None, **more):
        headers = _bearer(key) | ({"prefer": f"wait={wait}"} if wait else {})
        body = {"prompt": "a fox", "route": route, **more}
        return self._http.post(JOBS, json=body, headers=headers).raise_for_status().json()

    def _events(self, key, job, most=None):
        with self._http.stream("GET", f"{JOBS}/{job['id']}/events", headers=_bearer(key)) as stream:
            lines = stream.raise_for_status().iter_lines()
            events = (json.loads(line[5:])["type"] for line in lines if line.startswith("data:"))
            return list(itertools.islice(events, most))

    def _reply(self, call):
        return Reply(text=TEXT, images=[PICTURE], delay=self._chance.uniform(0.1, 1))

    def _unreliable_reply(self, call):
        return self._chance.choice(FAILURES) if self._chance.random() < 0.2 else self._reply(call)

    def _forget_calls(self):
        for provider in self._providers:
            provider.calls.clear()
            provider.other_calls.clear()


MIX = {
    Load.text: 30,
    Load.waited_text: 15,
    Load.followed_text: 12,
    Load.abandoned_stream: 4,
    Load.chat: 12,
    Load.image: 6,
    Load.edit: 2,
    Load.polled: 5,
    Load.cancel: 6,
    Load.browse: 7,
    Load.scrape: 1,
}


def _bearer(key):
    return {"authorization": f"Bearer {key.secret}"}
