"""Sends away the peers whose keys were revoked, and notices the end of a bench."""

import asyncio

from orchestrator.db import peers as queries
from orchestrator.db.link import Link
from orchestrator.worker.peers import Peers

EVERY = 0.5


class WatchPeers:
    def __init__(self, worker: str, link: Link, peers: Peers) -> None:
        self._worker = worker
        self._link = link
        self._peers = peers

    async def step(self) -> None:
        await asyncio.sleep(EVERY)
        self._peers.changed()
        if key_ids := self._peers.key_ids:
            self._peers.heed(await self._link.run(queries.standing(key_ids, self._worker)), key_ids)
