"""Hears which jobs finish, and their news. One connection serves all of a client's waiters."""

import secrets
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from contextlib import closing

from orchestrator.db import channels, jobs
from orchestrator.db.blocking_link import BlockingLink
from orchestrator.domain.errors import DatabaseError
from orchestrator.domain.event import News
from orchestrator.domain.generation import Generation

# A finished job or only its id, news of a running one, or None where some may have been missed.
Heard = Generation | str | News | None
Callback = Callable[[Heard], None]
LINGER = 30.0
PATIENCE = 10.0
# Where no notification can arrive, one question this often serves all of the waiters.
ASK_EVERY = 0.1


class Listener:
    def __init__(self, conninfo: str) -> None:
        self._conninfo = conninfo
        self.channel = f"orchestrator_news_{secrets.token_hex(16)}"
        self.jobs_channel = f"orchestrator_jobs_{secrets.token_hex(16)}"
        self._lock = threading.Lock()
        self._callbacks: defaultdict[str, set[Callback]] = defaultdict(set)
        self._running = False
        self._stay_until = 0.0

    def subscribe(self, ids: Collection[str], callback: Callback) -> None:
        with self._lock:
            for job_id in ids:
                self._callbacks[job_id].add(callback)
            if not self._running:
                self._running = True
                threading.Thread(target=self._run, name="orchestrator-listen", daemon=True).start()

    def unsubscribe(self, ids: Collection[str], callback: Callback) -> None:
        with self._lock:
            for job_id in ids:
                self._callbacks[job_id].discard(callback)
                if not self._callbacks[job_id]:
                    del self._callbacks[job_id]
            self._stay_until = time.monotonic() + LINGER

    def close(self) -> None:
        self._stay_until = 0.0

    def _is_needed(self) -> bool:
        with self._lock:
            self._running = bool(self._callbacks) or time.monotonic() < self._stay_until
            return self._running

    def _run(self) -> None:
        while True:
            try:
                with closing(BlockingLink(self._conninfo, PATIENCE)) as link:
                    return self._listen(link) if link.can_listen() else self._keep_asking(link)
            except DatabaseError:
                time.sleep(0.5)
                if not self._is_needed():
                    return None

    def _listen(self, link: BlockingLink) -> None:
        listen = channels.listen(channels.FINISHED, self.channel, self.jobs_channel)
        link.run(listen)
        listened_at = time.monotonic()
        with self._lock:
            for callback in set().union(*self._callbacks.values()):
                callback(None)
        while self._is_needed():
            if time.monotonic() - listened_at > channels.RELISTEN_EVERY:
                link.run(listen)
                listened_at = time.monotonic()
            for notification in link.notifications(1):
                if notification.channel == channels.FINISHED:
                    self._deliver((job_id, job_id) for job_id in notification.payload.split())
                else:
                    kind = News if notification.channel == self.channel else Generation
                    message = kind.model_validate_json(notification.payload)
                    self._deliver([(message.id, message)])

    def _keep_asking(self, link: BlockingLink) -> None:
        told: set[str] = set()
        while self._is_needed():
            with self._lock:
                told.intersection_update(self._callbacks)
                wanted = self._callbacks.keys() - told
            if wanted:
                ended = wanted - link.run(jobs.unfinished(wanted, None))
                self._deliver((job_id, job_id) for job_id in ended)
                told |= ended
            time.sleep(ASK_EVERY + len(wanted) / 5000)

    def _deliver(self, messages: Iterable[tuple[str, Heard]]) -> None:
        with self._lock:
            for job_id, message in messages:
                for callback in self._callbacks.get(job_id, ()):
                    callback(message)
