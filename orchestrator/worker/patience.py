"""How a worker outlives errors: it says so once, waits a little, and tries again."""

import asyncio
import logging
import random
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import NoReturn

from orchestrator.db.link import Link
from orchestrator.db.query import Query, T
from orchestrator.domain.errors import OrchestratorError

log = logging.getLogger("orchestrator.worker")


class Trouble:
    """Paces the retries of one activity, and logs when its trouble starts, changes or ends."""

    def __init__(
        self, activity: str, longest_pause: float = 0.5, job_id: str | None = None
    ) -> None:
        self._fields = {"activity": activity} | ({"job_id": job_id} if job_id else {})
        self._longest_pause = longest_pause
        self._pause = 0.0
        self._last_error = ""

    async def pause_after(self, error: Exception) -> None:
        if str(error) != self._last_error:
            self._last_error = str(error)
            unexpected = not isinstance(error, OrchestratorError)
            fields = self._fields | {"error": str(error)}
            log.warning("retrying", extra=fields, exc_info=error if unexpected else None)
        self._pause = min(max(self._pause * 2, 0.05), self._longest_pause)
        await asyncio.sleep(self._pause * random.uniform(0.5, 1))

    def over(self) -> None:
        if self._pause:
            log.info("recovered", extra=self._fields)
            self._pause, self._last_error = 0.0, ""


async def keep_doing(activity: str, step: Callable[[], Awaitable[None]]) -> NoReturn:
    """Repeat a step, which does its own waiting, whatever it raises."""
    trouble = Trouble(activity)
    while True:
        try:
            await step()
        except Exception as error:
            await trouble.pause_after(error)
        else:
            trouble.over()


async def until_answered(
    link: Link, query: Query[T], activity: str, *, unless: tuple[type[Exception], ...] = ()
) -> T:
    """Repeat a query through any outage. The errors in `unless` are raised instead."""
    trouble = Trouble(activity)
    while True:
        try:
            answer = await link.run(query)
        except unless:
            raise
        except Exception as error:
            await trouble.pause_after(error)
        else:
            trouble.over()
            return answer


async def wait_for(event: asyncio.Event, seconds: float | None) -> None:
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()
