"""What ends the claim loop's pause."""

import asyncio


class Wake(asyncio.Event):
    def __init__(self) -> None:
        super().__init__()
        # False after a claim that left nothing queued, since a new job announces itself.
        self.room_matters = True

    def on_room(self) -> None:
        if self.room_matters:
            self.set()
