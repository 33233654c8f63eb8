"""What a peer's results say of it. A bad one is benched, and no breaker is moved."""

import time

from orchestrator.routing.failover import CALLERS_FAULTS

FIRST_BENCH, LONGEST_BENCH = 5.0, 600.0
FAILURES_IN_A_ROW = 5
# No request can be to blame for these.
_OWN_FAULTS = ("bad_output", "timeout")


class Conduct:
    def __init__(self) -> None:
        self.why_benched = ""
        self._bench = 0.0
        self._benched_until = 0.0
        self._failures = 0

    @property
    def is_benched(self) -> bool:
        return time.monotonic() < self._benched_until

    @property
    def is_on_trial(self) -> bool:
        """It has been benched, and has had no success since. It gets one job at a time."""
        return self._bench > 0

    @property
    def is_failing(self) -> bool:
        return self._failures > 0

    @property
    def can_be_forgotten(self) -> bool:
        return not self.is_on_trial or time.monotonic() > self._benched_until + LONGEST_BENCH

    def succeeded(self) -> None:
        if not self.is_benched:
            self._failures, self._bench = 0, 0.0

    def failed(self, code: str, *, others_do_well: bool) -> None:
        """A peer that refuses everything would end every job, but its callers may deserve it."""
        self._failures += 1
        is_too_many = self._failures >= FAILURES_IN_A_ROW
        if code in _OWN_FAULTS or (is_too_many and (others_do_well or code not in CALLERS_FAULTS)):
            self.bench(code)

    def bench(self, why: str) -> None:
        if not self.is_benched:  # Its other jobs may be about to fail for the same cause.
            self._bench = min(max(self._bench * 2, FIRST_BENCH), LONGEST_BENCH)
            self._benched_until = time.monotonic() + self._bench
            self._failures = FAILURES_IN_A_ROW
            self.why_benched = why
