"""Follows a remote job to its end. No failed poll ends it, for it may be paid for already."""

import asyncio
import re
import time

from orchestrator.domain.failure import Failure
from orchestrator.domain.lease import RemoteJob
from orchestrator.providers.adapter import Missing, Pending
from orchestrator.providers.call import Answer, Call
from orchestrator.providers.holder import Holder

# The pause grows with the job's age, so polling adds about 2% to its time.
SHARE_OF_AGE = 1 / 25
LONGEST_PAUSE = 2.0
LONGEST_RETRY_PAUSE = 10.0
# A provider may not know a job for the first moments after it has accepted it.
MISSING_FOR = 10.0
# Past run_timeout the result may be there all the same, if the job waited for a worker.
LAST_TRIES = 3
# For this long past run_timeout, too, it may be left to a worker with another key.
PASS_ON_FOR = 60.0
_COULD_BE_A_KEY = re.compile(r"[\w%+/:=-]{20,}")


class Polling:
    def __init__(self, holder: Holder, call: Call, job: RemoteJob, began: float) -> None:
        """`began` is by `time.monotonic`."""
        self._holder = holder
        self._call = call
        self._job = job
        self._began = began
        self._failures = 0
        self._missing_since: float | None = None
        self._text = ""

    async def until_ended(self) -> Answer | Failure:
        """Raises `Failure` where it gives up on a job that may still be running."""
        pause = self._holder.provider().poll_every
        while True:
            self._holder.before_poll()
            await asyncio.sleep(pause)
            try:
                state = await self._holder.provider().poll(self._call, self._job)
            except Failure as failure:
                pause = self._after_failure(failure)
                continue
            if isinstance(state, Failure) and not self._holder.has_submitting_key:
                # The job's error may quote that key, which this worker's scrubber has never seen.
                state.message = _COULD_BE_A_KEY.sub("[redacted]", state.message)
            if not isinstance(state, Pending):
                return state
            pause = self._after_pending(state)

    def _after_pending(self, state: Pending) -> float:
        self._failures, self._missing_since = 0, None
        self._check_time("")
        self._call.report_progress(state.progress)
        if len(state.text) > len(self._text) and state.text.startswith(self._text):
            self._call.report_text(state.text[len(self._text) :])
            self._text = state.text
        shortest = self._holder.provider().poll_every
        if state.text and self._call.feed.watched:
            return shortest
        return max(shortest, min((time.monotonic() - self._began) * SHARE_OF_AGE, LONGEST_PAUSE))

    def _after_failure(self, failure: Failure) -> float:
        self._failures += 1
        overdue = time.monotonic() - self._began - self._holder.provider().entry.run_timeout
        self._holder.poll_failed(failure, may_pass_on=overdue < PASS_ON_FOR)
        if not isinstance(failure, Missing):
            self._missing_since = None
        elif self._missing_since is None:
            self._missing_since = time.monotonic()
        elif time.monotonic() - self._missing_since >= MISSING_FOR:
            raise Missing(f"the provider has lost the job or its result: {failure.message}")
        if self._failures >= LAST_TRIES:
            self._check_time(f"; its last poll failed: {failure.message}")
        longest = LONGEST_RETRY_PAUSE if self._missing_since is None else 1
        return min(0.1 * 2.0 ** min(self._failures, 10), longest)

    def _check_time(self, cause: str) -> None:
        allowed = self._holder.provider().entry.run_timeout
        if time.monotonic() - self._began > allowed:
            message = f"the job did not end within its run_timeout of {allowed:g} s{cause}"
            raise Failure("timeout", message, lost=bool(cause), billed="maybe")
