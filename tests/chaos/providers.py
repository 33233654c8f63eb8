"""Providers that fail, hang, drip and lie, and that keep a log of their own."""

import hashlib
import itertools
import math
import random
import time
from collections import Counter
from dataclasses import dataclass, field, replace
from functools import partial

from orchestrator.testing import Gate, ReceivedCall, Reply
from tests.chaos.terms import KINDS, POLLED, TIMEOUT
from tests.support.samples import picture

# How often in 1,000 calls a provider does each. The rest are plain successes.
_HABITS = {
    "error": 30,
    "rate limit": 5,
    "bad request": 5,
    "bad key": 1,
    "hang": 5,
    "hang up": 8,
    "not JSON": 4,
}
_DIRECT_HABITS = {"drip": 20, "endless drip": 4, "break off": 8, "refuse the prompt": 4}
_IMAGE_HABITS = {"cut image": 6, "no image": 6}
_POLLED_HABITS = {"fail later": 15}
_TEXT_HABITS = {"echo the key": 20, "end quietly": 8}
_GOOD = {"succeed", "drip", "echo the key"}
_UNBILLED = {"error", "rate limit", "bad request", "bad key", "refuse the prompt"}


@dataclass
class Call:
    """One line of a provider's log. Times are by `time.monotonic`."""

    provider: str
    prompt: str
    key: str
    outputs: int
    habit: str
    began: float
    ended: float = math.inf
    remote_id: str | None = None
    # The hash of each image, or the words that its text begins with.
    made: list[str] = field(default_factory=list)

    @property
    def is_good(self):
        return self.habit in _GOOD

    @property
    def is_billed(self):
        return self.habit not in _UNBILLED


class Providers:
    def __init__(self, simulator, seed):
        self.down = set()
        self.behaving = False
        self._simulator = simulator
        self._seed = seed
        self._log: list[tuple[Call, ReceivedCall]] = []
        self._times_asked = Counter()
        self._serials = itertools.count(1)
        self._cancelled_at = {}
        self._chance = random.Random(f"{seed} polls")
        for name in KINDS:
            simulator.provider(name).always(partial(self._answer, name))
            simulator.provider(name).intercept = partial(self._answer_poll, name)

    def log(self):
        remote = {id(job.call): job for p in POLLED for job in self._simulator.provider(p).jobs}
        for call, received in self._log:
            call.ended = received.ended_at or math.inf
            if job := remote.get(id(received)):
                ends = math.inf if job.reply.gate else call.began + job.reply.delay
                call.remote_id = job.id
                call.ended = min(ends, self._cancelled_at.get(job.id, math.inf))
        return [call for call, _ in self._log]

    def _answer(self, name, received):
        self._times_asked[received.prompt] += 1
        chance = random.Random(
            f"{self._seed} {received.prompt} {self._times_asked[received.prompt]}"
        )
        habit = "error" if name in self.down else self._choose_habit(name, chance)
        call = Call(
            name, received.prompt, _key(received), received.asked.n, habit, received.received_at
        )
        self._log.append((call, received))
        return _reply(call, self._success(call, chance))

    def _choose_habit(self, name, chance):
        habits = _HABITS | (_POLLED_HABITS if name in POLLED else _DIRECT_HABITS)
        habits |= _TEXT_HABITS if name in ("writer", "paced") else _IMAGE_HABITS
        weights = {"succeed": 1000 - sum(habits.values())} | ({} if self.behaving else habits)
        return chance.choices(list(weights), list(weights.values()))[0]

    def _success(self, call, chance):
        """No two results are alike, so that an output shows which call it came from."""
        is_slow = call.provider in POLLED or chance.random() < 0.15
        delay = chance.uniform(0.5, 4) if is_slow else chance.uniform(0, 0.2)
        serials = [next(self._serials) for _ in range(call.outputs)]
        if call.provider in ("writer", "paced"):
            call.made = [f"answer {serials[0]}:"]
            return Reply(text=call.made[0] + " word" * 20, delay=delay)
        images = [picture(tuple(serial.to_bytes(3))) for serial in serials]
        call.made = [hashlib.sha256(image).hexdigest() for image in images]
        return Reply(images=images, links=chance.random() < 0.3, delay=delay)

    def _answer_poll(self, name, received):
        if name in self.down or (not self.behaving and self._chance.random() < 0.05):
            return self._chance.choice(
                [
                    Reply.error(503, message=f"no service for {_key(received)}"),
                    Reply(body=b"<html>Please wait</html>"),
                    Reply(json={}, hang_up="before"),
                ]
            )
        if received.path.endswith("/cancel"):
            self._cancelled_at.setdefault(received.path.split("/")[-2], time.monotonic())
        return None


def _key(received):
    headers = received.headers
    return (headers.get("x-api-key") or headers["authorization"]).split()[-1]


def _reply(call, success):
    echo = f"the key {call.key} was used"
    failed = {"status": "failed", "error": echo}
    crashed = Reply(status=500, json={"detail": echo, "error_type": "runner_server_error"})
    return {
        "succeed": success,
        "error": Reply.error(503, message=echo),
        "rate limit": Reply.error(429, headers={"retry-after": "1"}),
        "bad request": Reply.error(400, message=echo),
        "bad key": Reply.error(401, "invalid_api_key", echo),
        "refuse the prompt": Reply.error(400, "content_policy_violation"),
        "hang": replace(success, gate=Gate()),
        "hang up": replace(success, hang_up="before"),
        "break off": replace(success, hang_up="midway"),
        "end quietly": replace(success, hang_up="quietly"),
        "drip": replace(success, drip=1.5),
        "endless drip": replace(success, drip=TIMEOUT * 10),
        "not JSON": Reply(body=f"<html>{echo}</html>".encode(), headers={"x-request-id": call.key}),
        "cut image": replace(success, images=[image[:-30] for image in success.images or ()]),
        "no image": replace(success, images=[]),
        "fail later": replace(success, result=failed if call.provider == "replicate" else crashed),
        "echo the key": replace(success, text=f"{success.text} \0 {echo}"),
    }[call.habit]
