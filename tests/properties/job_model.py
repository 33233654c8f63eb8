"""What the manual says becomes of jobs, in plain Python. Times are seconds, and money dollars."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field, replace
from itertools import count
from math import inf

from tests.properties.breaker_model import Breaker, Call
from tests.properties.world import DAY, START

ROUTES_FILE = """
[providers.a]
kind = "openai"
base_url = "{simulator}/a/v1"
max_concurrency = 3
daily_budget = 9

[providers.b]
kind = "openai"
base_url = "{simulator}/b/v1"

[routes.both]
kind = "text"
max_failover = 2
deadline = 600
members = [
  { provider = "a", model = "m", cost = 2 },
  { provider = "b", model = "m", cost = 1, tier = 1 },
]

[routes.one]
kind = "text"
max_failover = 1
deadline = 200
queue_timeout = 60
max_queued = 4
members = [{ provider = "a", model = "m", cost = 2 }]
"""
PRICE, CAP, BUDGET = {"a": 2, "b": 1}, {"a": 3, "b": inf}, {"a": 9, "b": inf}
MEMBERS, MAX_FAILOVER = {"both": "ab", "one": "a"}, {"both": 2, "one": 1}
DEADLINE, QUEUE_TIMEOUT = {"both": 600, "one": 200}, {"both": inf, "one": 60}
MAX_QUEUED = {"both": inf, "one": 4}
LEASE = 15
CALLERS_FAULTS = ("invalid_request", "content_policy")


@dataclass
class Attempt:
    provider: str
    reserved: int
    call: Call
    token: str | None
    expires: int
    remote_ids: list = field(default_factory=list)


@dataclass
class Job:
    route: str
    owner: str
    key: str | None
    n: int
    priority: str
    start: int
    # Its place in its line: a second, and then the order within that second.
    ready: tuple
    id: str = ""
    ending: tuple | None = None  # Its status, and its error's code.
    attempt: Attempt | None = None
    spent: int = 0
    last_code: str | None = None
    tried: set = field(default_factory=set)
    refused: set = field(default_factory=set)
    parked_until: float = 0
    rate_limits: Counter = field(default_factory=Counter)

    @property
    def status(self):
        return self.ending[0] if self.ending else "running" if self.attempt else "queued"

    @property
    def line(self):
        return self.route, self.owner, self.priority, self.tried, self.refused

    @property
    def expiry(self):
        in_queue = inf if self.attempt or self.last_code else QUEUE_TIMEOUT[self.route]
        return self.start + min(DEADLINE[self.route], in_queue)


class Model:
    def __init__(self):
        self.now = START
        self.jobs = {}
        self.limits = defaultdict(lambda: defaultdict(lambda: inf))
        self.breakers = {"a": Breaker(), "b": Breaker()}
        self.ledger = Counter()  # By owner, day and provider.
        # Each has its provider, and when it stops keeping a slot there.
        self.unwanted, self.hangups = {}, {}
        self._order = count()

    def having(self, status, **fields):
        jobs = (job for job in self.jobs.values() if job.status == status)
        return [job for job in jobs if fields.items() <= vars(job).items()]

    def holder(self, lease):
        job = self.jobs.get(lease.id)
        return job if job and job.attempt and job.attempt.token == lease.token else None

    def place(self, delay=0):
        return self.now + delay, next(self._order)

    def verdict(self, new):
        """The job that an enqueue gives, or the name of its refusal."""
        for old in self.jobs.values():
            if new.key and (old.owner, old.key) == (new.owner, new.key):
                return old if (old.route, old.n) == (new.route, new.n) else "KeyConflict"
        if (
            len(self.having("queued", route=new.route)) >= MAX_QUEUED[new.route]
            or len(self.having("queued", owner=new.owner)) >= self.limits[new.owner]["max_queued"]
        ):
            return "QueueFull"
        can_pay = any(self._can_pay(new, member, new.start) for member in MEMBERS[new.route])
        return new if can_pay else "BudgetExceeded"

    def member_for(self, job):
        """Where a queued job may start now, if anywhere."""
        is_due = max(job.start, job.parked_until) <= self.now < job.expiry
        running = self.having("running", owner=job.owner)
        if not is_due or len(running) >= self.limits[job.owner]["max_running"]:
            return None
        usable = (member for member in MEMBERS[job.route] if member not in job.refused)
        for member in sorted(usable, key=job.tried.__contains__):
            if not self._can_pay(job, member, self.now):
                continue
            if self._has_room(member):
                return member if self._can_pay(job, member, self.now, reserving=True) else None
            if not self.breakers[member].is_open:
                return None  # It is only busy, and is waited for.
        return None

    def must_start(self, job):
        """As `member_for`, but for the cases in which a budget may hold a job a little longer."""
        if not self.is_first_in_line(job) or not (chosen := self.member_for(job)):
            return False
        # Its owner's overdue job can take its turn, until upkeep has failed that.
        if any(each.expiry <= self.now for each in self.having("queued", owner=job.owner)):
            return False
        return not any(self._may_wait_for(job, m) for m in MEMBERS[job.route] if m != chosen)

    def _may_wait_for(self, job, member):
        if self._can_pay(job, member, self.now):
            return not self._can_pay(job, member, self.now, reserving=True)
        # That other owners have spent a provider's budget is found out once it has room.
        is_spent = not self._can_pay(replace(job, owner="nobody"), member, self.now)
        return is_spent and not self._has_room(member)

    def _has_room(self, member):
        return self.breakers[member].admits(self.now) and self._slots_used(member) < CAP[member]

    def is_first_in_line(self, job):
        return not any(
            other.ready < job.ready and other.parked_until <= self.now < other.expiry
            for other in self.having("queued")
            if other.line == job.line
        )

    def start(self, job, member, token):
        call = self.breakers[member].begin(job.id, self.now)
        job.attempt = Attempt(member, PRICE[member] * job.n, call, token, self.now + LEASE)

    def settle(self, job, failure, delay):
        attempt = self._end_attempt(job, is_billed=not failure or failure.billed != "no")
        self.breakers[attempt.provider].end(attempt.call, failure, self.now)
        job.spent += _spends_an_attempt(failure, attempt.call.is_probe)
        if failure is None:
            job.ending = "succeeded", None
            return
        if failure.code != "worker_lost" or failure.billed != "no":
            job.last_code = failure.code
        if failure.code == "invalid_request":
            job.refused = job.refused | {attempt.provider}
        job.parked_until = self.now + delay
        is_hopeless = failure.code == "content_policy" or job.refused == set(MEMBERS[job.route])
        if is_hopeless or job.spent > MAX_FAILOVER[job.route]:
            is_callers = failure.code in CALLERS_FAULTS
            job.ending = "failed", failure.code if is_callers else "failover_exhausted"
        elif failure.code == "rate_limited" and failure.billed == "no":
            self._sit_out(job, attempt.provider)

    def stop(self, job, status, code=None):
        if job.attempt:
            attempt = self._end_attempt(job, is_billed=True)
            self.breakers[attempt.provider].abandon(attempt.call)
            job.spent += 1
            if attempt.token:
                self.hangups[job.id] = attempt.provider, attempt.expires
        job.ending = job.ending or (status, code)

    def expire(self):
        for job in self.having("queued") + self.having("running"):
            if job.expiry > self.now:
                continue
            if job.last_code == "invalid_request" and not job.attempt:
                self.stop(job, "failed", job.last_code)
            elif job.expiry < job.start + DEADLINE[job.route]:
                self.stop(job, "failed", "queue_timeout")
            else:
                self.stop(job, "failed", "deadline_exceeded")

    def disown(self, provider, remote_id):
        self.unwanted.setdefault(remote_id, (provider, self.now + 60))

    def _sit_out(self, job, member):
        job.rate_limits[member] += 1
        if job.rate_limits[member] >= 3:
            pause = self.breakers[member].pause
            job.parked_until = self.now + min(pause * (job.rate_limits[member] - 1), 120)

    def _end_attempt(self, job, is_billed):
        attempt, job.attempt = job.attempt, None
        if is_billed:
            self.ledger[job.owner, attempt.call.began // DAY, attempt.provider] += attempt.reserved
        for remote_id in attempt.remote_ids:
            self.disown(attempt.provider, remote_id)
        return attempt

    def _slots_used(self, member):
        lingering = [*self.unwanted.values(), *self.hangups.values()]
        return sum(job.attempt.provider == member for job in self.having("running")) + sum(
            provider == member and until > self.now for provider, until in lingering
        )

    def _can_pay(self, job, member, moment, reserving=False):
        used = self.ledger.copy()
        for other in self.having("running") if reserving else ():
            attempt = other.attempt
            used[other.owner, attempt.call.began // DAY, attempt.provider] += attempt.reserved
        today = [(o, p, cost) for (o, day, p), cost in used.items() if day == moment // DAY]
        by_owner = sum(cost for owner, _, cost in today if owner == job.owner)
        at_member = sum(cost for _, provider, cost in today if provider == member)
        left = min(self.limits[job.owner]["daily_budget"] - by_owner, BUDGET[member] - at_member)
        return PRICE[member] * job.n <= left


def _spends_an_attempt(failure, is_probe):
    if failure is None or failure.billed != "no":
        return True
    if failure.code in ("rate_limited", "worker_lost"):
        return False
    return not is_probe or failure.isolated or failure.code in CALLERS_FAULTS
