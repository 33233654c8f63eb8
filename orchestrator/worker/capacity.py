"""How many more jobs a worker can take."""

from orchestrator.worker.jobs import Jobs
from orchestrator.worker.options import DEFAULT_CONCURRENCY
from orchestrator.worker.view import View


class Capacity:
    """Unless a total is set, slow calls to other providers cannot keep a local model idle."""

    def __init__(self, total: int | None, view: View, jobs: Jobs) -> None:
        self._total = total
        self._view = view
        self._jobs = jobs

    @property
    def total(self) -> int:
        if self._view.for_peers:
            return self._view.peers.slots
        return self._total or DEFAULT_CONCURRENCY + self._most_local

    @property
    def slots(self) -> int:
        if self._view.for_peers:
            return sum(self.rooms().values())
        if self._total:
            return self._total - len(self._jobs)
        return self.remote_room + self._local_room

    @property
    def remote_room(self) -> int:
        if self._total:
            return self.slots
        return max(DEFAULT_CONCURRENCY - (len(self._jobs) - self._jobs.local_count), 0)

    def rooms(self) -> dict[str, int]:
        """For each provider that has less than `slots`."""
        if self._view.for_peers:
            return self._view.peers.rooms()
        rooms = self._view.models.rooms()
        if self._total or not rooms:
            return rooms
        local = {name: min(room, self._local_room) for name, room in rooms.items()}
        return dict.fromkeys(self._view.providers, self.remote_room) | local

    @property
    def _most_local(self) -> int:
        """While a model runs one batch, another waits for it and a third is being stored."""
        models = self._view.models
        return max(DEFAULT_CONCURRENCY, 3 * models.most_requests) if models.pools else 0

    @property
    def _local_room(self) -> int:
        return max(self._most_local - self._jobs.local_count, 0)
