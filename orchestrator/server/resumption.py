"""Lets a reader of events go on where it stopped, at any server.

Events are never stored, but each listener gets the text from its beginning. So an event's id says
what the reader has so far: the attempt, and each output's length and checksum.
"""

import re
from collections.abc import Iterator
from typing import NamedTuple
from zlib import crc32

from orchestrator.domain.event import Event
from orchestrator.server.errors import invalid

END = "end"
_ID = re.compile(r"\d{1,9}(-\d{1,4}\.\d{1,10}\.[0-9a-f]{1,8}){0,100}", re.ASCII)
Numbered = tuple[str, Event]


class _Told(NamedTuple):
    length: int = 0
    checksum: int = 0

    def then(self, text: str) -> "_Told":
        return _Told(self.length + len(text), crc32(text.encode(), self.checksum))


class Resumption:
    def __init__(self, last_id: str) -> None:
        if last_id not in ("", END) and not _ID.fullmatch(last_id):
            raise invalid("Last-Event-ID", "is not the id of an event")
        attempt, *texts = ("0" if last_id in ("", END) else last_id).split("-")
        # What the reader has. Attempt 0 is none.
        self._attempt = int(attempt)
        self._told = {
            int(index): _Told(int(length), int(checksum, 16))
            for index, length, checksum in (text.split(".") for text in texts)
        }
        # What has been heard here, until it is known to be what the reader has.
        self._heard: dict[int, str] | None = {} if self._attempt else None

    def pass_on(self, event: Event) -> Iterator[Numbered]:
        """The events that the reader is to get for this one, each with its id."""
        if self._heard is None:
            yield self._numbered(event)
        elif event.type == "text":
            self._heard[event.index] = self._heard.get(event.index, "") + event.text
            yield from self._catch_up(self._heard)
        elif event.type == "started" and event.attempt != self._attempt:
            yield from self._restart()
            yield self._numbered(event)
        elif event.type == "started":
            yield from self._catch_up(self._heard)
        elif event.type == "restart":
            yield from self._restart()
        elif event.type == "finished":
            if event.job and event.job.status == "succeeded":  # With less text than the reader has.
                yield from self._tell_afresh(self._heard)
            yield self._numbered(event)
        else:
            yield self._numbered(event)

    def _catch_up(self, heard: dict[int, str]) -> Iterator[Numbered]:
        if any(len(heard.get(index, "")) < told.length for index, told in self._told.items()):
            return
        # An attempt that was given back leaves its number to the next, whose text may differ.
        if any(
            _Told().then(heard.get(i, "")[: told.length]) != told for i, told in self._told.items()
        ):
            yield from self._tell_afresh(heard)
        else:
            self._heard = None
            yield from self._tell_the_rest(heard)

    def _tell_afresh(self, heard: dict[int, str]) -> Iterator[Numbered]:
        attempt = self._attempt
        yield from self._restart()
        yield self._numbered(Event(type="started", attempt=attempt))
        yield from self._tell_the_rest(heard)

    def _tell_the_rest(self, heard: dict[int, str]) -> Iterator[Numbered]:
        for index, text in heard.items():
            if rest := text[self._told.get(index, _Told()).length :]:
                yield self._numbered(
                    Event(type="text", attempt=self._attempt, index=index, text=rest)
                )

    def _restart(self) -> Iterator[Numbered]:
        self._heard = None
        yield self._numbered(Event(type="restart", attempt=self._attempt))

    def _numbered(self, event: Event) -> Numbered:
        if event.type == "finished":
            return END, event
        if event.type == "text":
            self._told[event.index] = self._told.get(event.index, _Told()).then(event.text)
        elif event.type != "progress":
            self._told = {}
            self._attempt = (event.type == "started" and event.attempt) or 0
        texts = (f"-{i}.{told.length}.{told.checksum:x}" for i, told in self._told.items())
        return f"{self._attempt}{''.join(texts)}", event
