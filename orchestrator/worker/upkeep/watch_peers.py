"""Sends away the peers whose keys were revoked, and ends benches and grace periods."""

import asyncio
import time

from orchestrator.db import peers as queries
from orchestrator.db.link import Link
from orchestrator.domain.errors import DatabaseError
from orchestrator.worker.peers import Peers

EVERY = 0.5
STALL = 1.0


class WatchPeers:
    def __init__(self, worker: str, link: Link, peers: Peers) -> None:
        self._worker = worker
        self._link = link
        self._peers = peers

    async def step(self) -> None:
        await asyncio.sleep(EVERY)
        if key_ids := self._peers.key_ids:
            asked_at = time.monotonic()
            try:
                standing = await self._link.run(queries.standing(key_ids, self._worker))
            except DatabaseError:
                self._peers.lost_touch()
                raise
            if time.monotonic() - asked_at > STALL:
                self._peers.lost_touch()
            self._peers.heed(standing, key_ids)
        self._peers.changed()
