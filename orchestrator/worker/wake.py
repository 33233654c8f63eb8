"""What ends the claim loop's pause."""

import asyncio
from collections.abc import Callable

# How many more jobs a local model can take.
Room = Callable[[], int]


class Wake(asyncio.Event):
    """A new job sets it. Room for jobs does so only where a claim could come of it."""

    def __init__(self) -> None:
        super().__init__()
        self._jobs_wait = True
        self._during_claim: set[Room | None] | None = None

    def on_room(self, room: Room | None) -> None:
        if self._during_claim is not None:
            self._during_claim.add(room)  # That claim may fill it.
        elif self._jobs_wait and (room is None or room()):
            self.set()

    def before_claim(self) -> None:
        self._during_claim = set()

    def after_claim(self, *, jobs_wait: bool) -> None:
        rooms, self._during_claim, self._jobs_wait = self._during_claim, None, jobs_wait
        for room in rooms or ():
            self.on_room(room)
