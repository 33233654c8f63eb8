"""Watches one job for events. As with `Wait`, its user only supplies the sleeping."""

import time
from collections import deque
from datetime import timedelta
from typing import Self

from orchestrator.client.backend import Backend
from orchestrator.client.listener import Heard
from orchestrator.client.transcript import Transcript
from orchestrator.client.wait import Wait, Wake
from orchestrator.db import events
from orchestrator.domain.errors import DatabaseError
from orchestrator.domain.event import Event, News
from orchestrator.domain.ids import JobId, checked_id

WATCH_FOR = timedelta(minutes=1)
RENEW_EVERY = 20.0
# A gap is asked about once, and not for each of the messages that follow it.
ASK_AGAIN_AFTER = 0.5


class Watch:
    def __init__(
        self,
        backend: Backend,
        job_id: JobId,
        owner: str | None,
        timeout: float | None,
        wake: Wake,
    ) -> None:
        self._job_id = checked_id(job_id)
        self._wait = Wait(backend, [job_id], owner, timeout, wake)
        self._backend = backend
        self._listener = backend.listener
        self._wake = wake
        self._transcript = Transcript()
        self._news: deque[News] = deque()
        self._asked_at = self._ask_at = 0.0
        self._missed = True

    def __enter__(self) -> Self:
        self._listener.subscribe([self._job_id], self._notify)
        self._wait.__enter__()
        return self

    def __exit__(self, *error: object) -> None:
        self._listener.unsubscribe([self._job_id], self._notify)
        self._wait.__exit__(*error)

    @property
    def pending(self) -> set[str]:
        return self._wait.pending

    def collect(self) -> list[Event]:
        finished = self._wait.collect()  # First, since it refuses another owner's job.
        heard = [self._news.popleft() for _ in range(len(self._news))]
        told = [event for news in heard for event in self._transcript.hear(news)]
        for job in finished:
            return [*told, *self._transcript.finish(job)]
        if self._transcript.has_gap:
            self._transcript.has_gap, self._missed = False, True
            self._ask_at = min(self._ask_at, self._asked_at + ASK_AGAIN_AFTER)
        if time.monotonic() >= self._ask_at:
            self._ask()
        return told

    def pause(self) -> float:
        return min(self._wait.pause(), max(self._ask_at - time.monotonic(), 0))

    def _ask(self) -> None:
        self._asked_at = time.monotonic()
        self._ask_at = self._asked_at + RENEW_EVERY
        # With nothing heard, the worker may have missed that it is watched.
        replay, self._missed = self._missed or not self._transcript.is_live, False
        try:
            channel = self._listener.channel
            self._backend.run(events.watch(self._job_id, channel, WATCH_FOR, replay=replay))
        except DatabaseError:
            self._ask_at, self._missed = time.monotonic() + ASK_AGAIN_AFTER, True

    def _notify(self, heard: Heard) -> None:
        if heard is None:
            self._ask_at, self._missed = 0.0, True
        elif isinstance(heard, News):
            self._news.append(heard)
        self._wake()
