"""A client's database and store, each opened on first use."""

from orchestrator.client.listener import Listener
from orchestrator.db.pool import Pool
from orchestrator.db.query import Query, T
from orchestrator.domain.per_process import PerProcess
from orchestrator.settings import Settings
from orchestrator.storage.location import open_store
from orchestrator.storage.store import Store


class Backend:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.pool = Pool(settings.start_database)
        self._verified = False
        self._store = PerProcess(lambda: open_store(settings.storage_url))
        self._listener = PerProcess(lambda: Listener(settings.conninfo))

    def verify(self) -> None:
        """On a connection of our own, where a missing schema aborts no caller's transaction."""
        if not self._verified:
            self.settings.verify(self.pool)
            self._verified = True

    def run(self, query: Query[T]) -> T:
        self.verify()
        return self.pool.run(query)

    @property
    def store(self) -> Store:
        self.verify()
        return self._store.get()

    @property
    def listener(self) -> Listener:
        return self._listener.get()
