"""What a peer's results say of it. A bad one is benched, and no breaker is moved."""

import time

from orchestrator.domain.failure import Failure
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
    def can_be_forgotten(self) -> bool:
        return not self.is_on_trial or time.monotonic() > self._benched_until + LONGEST_BENCH

    def succeeded(self) -> None:
        if not self.is_benched:
            self._failures, self._bench = 0, 0.0

    def judge(self, failure: Failure, *, has_company: bool) -> Failure:
        """Gives the failure as the job is to record it.

        A peer that refuses everything would end every job. Its callers may be right to be refused,
        though, so that counts only where another peer could do better.
        """
        is_refusal = failure.code in CALLERS_FAULTS
        if is_refusal and has_company and self.is_on_trial:
            failure = Failure("unavailable", f"a peer on trial refused it: {failure.message}")
        if has_company or not is_refusal:
            self._failures += 1
            if failure.code in _OWN_FAULTS or self._failures >= FAILURES_IN_A_ROW:
                self.bench(failure.code)
        failure.isolated = True
        return failure

    def bench(self, why: str) -> None:
        if not self.is_benched:  # Its other jobs may be about to fail for the same cause.
            self._bench = min(max(self._bench * 2, FIRST_BENCH), LONGEST_BENCH)
            self._benched_until = time.monotonic() + self._bench
            self._failures = FAILURES_IN_A_ROW
            self.why_benched = why
