"""The peers that are connected to one server, and which of them gets a job."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Mapping
from typing import Any
from uuid import uuid4

from orchestrator.db.peers import Standing
from orchestrator.providers.provider import Provider
from orchestrator.providers.remote import wire
from orchestrator.providers.remote.channel import Channel
from orchestrator.providers.remote.conduct import Conduct
from orchestrator.providers.remote.entry import RemoteEntry
from orchestrator.providers.remote.peer import Peer
from orchestrator.providers.remote.task import Task
from orchestrator.providers.remote.wire import Close, Closed

Seat = tuple[Peer, Task]
_READY = {"idle", "working"}


def replaced() -> Closed:
    return Closed(Close.REPLACED, "the peer has connected again")


class Peers:
    def __init__(self, wake: asyncio.Event, outdated: asyncio.Event) -> None:
        """`wake` is set when there is room for jobs, and `outdated` when the advert changes."""
        # Those that have left stay for their grace period, so that no job spills to a later tier.
        self._peers: dict[str, Peer] = {}
        # Connections that have ended, until their grace period does.
        self._departed: list[Peer] = []
        self._in_touch_since = time.monotonic()
        self._conduct: defaultdict[str, Conduct] = defaultdict(Conduct)
        self._entries: dict[str, RemoteEntry] = {}
        self._served_elsewhere: set[str] = set()
        self._wake = wake
        self._outdated = outdated
        self._last_state: object = None
        self._last_rooms: dict[str, int] = {}

    @property
    def key_ids(self) -> set[str]:
        return {peer.key_id for peer in (*self._peers.values(), *self._departed)}

    @property
    def slots(self) -> int:
        return sum(peer.slots for peer in self._peers.values())

    @property
    def loading(self) -> list[str]:
        """Those whose peers are all on their way."""
        return [name for name, states in self._states().items() if not states & _READY]

    @property
    def problems(self) -> dict[str, str]:
        """Why it cannot serve a provider. Empty where it only has no peer, as most servers may."""
        peers = self._peers.values()
        awaited = {peer.provider for peer in peers if peer.is_worth_waiting_for}
        connected = {peer.provider for peer in peers}
        return {
            name: "its peers are all benched or down" if name in connected else ""
            for name in self._entries.keys() - awaited
        }

    def rooms(self) -> dict[str, int]:
        rooms = dict.fromkeys(self._entries, 0)
        for peer in self._peers.values():
            rooms[peer.provider] = rooms.get(peer.provider, 0) + peer.room
        return rooms

    def report(self) -> list[dict[str, Any]]:
        return [peer.report() for peer in self._peers.values()]

    def take_up(self, providers: Mapping[str, Provider]) -> None:
        entries = ((name, provider.entry) for name, provider in providers.items())
        self._entries = {name: entry for name, entry in entries if isinstance(entry, RemoteEntry)}
        for peer in self._peers.values():
            try:
                peer.entry = self._entry_for(peer.provider, peer.hello)
            except Closed as refusal:
                peer.channel.close(refusal.code, str(refusal))

    def join(self, key_id: str, provider: str, hello: wire.Hello, channel: Channel[Any]) -> Peer:
        """Raises `Closed`. It gets no new job until it is `welcomed`."""
        identity, entry = f"{key_id}:{hello.session}", self._entry_for(provider, hello)
        if earlier := self._peers.get(identity):
            if earlier.connection > (hello.connection or 0):
                raise replaced()
            earlier.channel.close(Close.REPLACED, str(replaced()))
        peer = Peer(identity, provider, entry, hello, channel, self._conduct[identity])
        peer.served = earlier.served if earlier else 0
        self._peers[identity] = peer
        return peer

    def seat(self, provider: str) -> Seat | None:
        """With the least busy of its peers. None where the room that was claimed for has gone."""
        free = [peer for peer in self._peers.values() if peer.provider == provider and peer.room]
        if not free:
            return None
        peer = min(free, key=lambda peer: (len(peer.tasks) / peer.slots, peer.given_a_job_at))
        task = Task(str(uuid4()), peer.channel)
        peer.tasks[task.id], peer.given_a_job_at = task, time.monotonic()
        return peer, task

    def leave(self, peer: Peer, why: Closed) -> None:
        peer.left(why)
        self._departed.append(peer)
        if why.code == Close.MALFORMED:  # It may be back, but not for these jobs.
            peer.give_up()
        elif why.code in (Close.GOODBYE, Close.UNWANTED, *wire.FINAL):
            self._forget(peer)
        self.changed()

    def others_do_well(self, peer: Peer) -> bool:
        others = (each for each in self._peers.values() if each.identity != peer.identity)
        return peer.provider in self._served_elsewhere or any(
            each.provider == peer.provider and each.does_well for each in others
        )

    def lost_touch(self) -> None:
        """No peer can come back while the database is away, so no grace period runs."""
        self._in_touch_since = time.monotonic()

    def heed(self, standing: Standing, asked_about: set[str]) -> None:
        self._served_elsewhere = standing.served_elsewhere
        for peer in self._peers.values():
            if peer.key_id in asked_about - standing.valid_keys:
                peer.channel.close(Close.UNAUTHORIZED, "its key was revoked")
        for peer in list(self._departed):
            if time.monotonic() - max(peer.left_at or 0, self._in_touch_since) > peer.entry.grace:
                self._forget(peer)

    def changed(self) -> None:
        """Also to be called as time passes, since benches end."""
        for name in self._conduct.keys() - self._peers.keys():
            if self._conduct[name].can_be_forgotten:
                del self._conduct[name]
        if (state := (self.loading, self.problems)) != self._last_state:
            self._last_state = state
            self._outdated.set()
        before, self._last_rooms = self._last_rooms, self.rooms()
        if any(room > before.get(name, 0) for name, room in self._last_rooms.items()):
            self._wake.set()

    def _forget(self, peer: Peer) -> None:
        peer.give_up()
        self._departed.remove(peer)
        if self._peers.get(peer.identity) is peer:
            del self._peers[peer.identity]

    def _states(self) -> dict[str, set[str]]:
        states: defaultdict[str, set[str]] = defaultdict(set)
        for peer in self._peers.values():
            states[peer.provider].add(peer.state)
        return dict(states)

    def _entry_for(self, provider: str, hello: wire.Hello) -> RemoteEntry:
        entry = self._entries.get(provider)
        if entry is None:
            raise Closed(Close.UNWANTED, f"there is no remote provider {provider!r}")
        if entry.model not in (None, hello.model):
            raise Closed(Close.UNWANTED, f"its provider takes only the model {entry.model}")
        return entry
