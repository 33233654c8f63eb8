"""One member's breaker, by the table of error codes in docs/guarantees.md. Times are seconds."""

from dataclasses import dataclass, field
from itertools import takewhile

OUTAGES = ("unavailable", "timeout", "bad_output")
ACCOUNT_FAULTS = ("unauthorized", "quota", "model_not_found")


@dataclass
class Circuit:
    probe_at: float | None = None
    cooldown: float = 0
    changes: int = 0
    # The newest first: the job for a failure, None for a success.
    results: list = field(default_factory=list)

    @property
    def is_open(self):
        return self.probe_at is not None

    def open(self, now):
        self.cooldown = min(self.cooldown * 2 or 5, 60)
        self.probe_at, self.results = now + self.cooldown, []
        self.changes += 1

    def close(self):
        self.probe_at, self.cooldown, self.results = None, 0, []
        self.changes += 1

    def count(self, failed_job, now):
        self.results = [failed_job, *self.results][:20]
        in_a_row, in_all = list(takewhile(bool, self.results)), list(filter(None, self.results))
        runs = ((in_a_row, 5), (in_all, 10))
        if failed_job and any(len(jobs) >= most and len({*jobs}) > 1 for jobs, most in runs):
            self.open(now)


@dataclass(frozen=True)
class Call:
    """What had happened to the breaker when a call began."""

    job: str
    began: float
    is_probe: bool
    changes: tuple[int, int]
    pauses: int


class Breaker:
    def __init__(self):
        self.outage, self.account = self.circuits = Circuit(), Circuit()
        self.is_probing = False
        self.paused_until = self.pause = self.pauses = 0

    @property
    def is_open(self):
        return self.outage.is_open or self.account.is_open

    def admits(self, now):
        if now < self.paused_until or (self.is_open and self.is_probing):
            return False
        return all(circuit.probe_at <= now for circuit in self.circuits if circuit.is_open)

    def begin(self, job, now):
        self.is_probing |= self.is_open
        changes = (self.outage.changes, self.account.changes)
        return Call(job, now, self.is_open, changes, self.pauses)

    def abandon(self, call):
        self.is_probing &= not call.is_probe

    def end(self, call, failure, now):
        self.abandon(call)
        if failure and failure.isolated:
            return
        code = failure and failure.code
        if code == "rate_limited":
            self._pause(call, failure.wait, now)
        elif code is None and call.began >= self.paused_until:
            self.pause = 0
        for circuit, changes in zip(self.circuits, call.changes, strict=True):
            if circuit.changes == changes:
                self._move(circuit, call, code, now)

    def reset(self):
        self.outage.close()
        self.account.close()
        self.paused_until = self.pause = 0

    def _move(self, circuit, call, code, now):
        if code in ACCOUNT_FAULTS and circuit is self.account:
            circuit.open(now)
        elif code is None and circuit.is_open:
            circuit.close()
        elif code in OUTAGES and circuit.is_open:
            circuit.open(now)
        elif code in (None, *OUTAGES) and circuit is self.outage:
            circuit.count(code and call.job, now)

    def _pause(self, call, named, now):
        if named is None and self.pause and call.pauses < self.pauses:
            return  # A burst is one pause.
        wait = min(named, 600) if named else min(self.pause * 2 or 1, 60)
        self.paused_until = max(self.paused_until, now + wait)
        self.pause = self.paused_until - now
        self.pauses += 1
