"""A client's database and store, each opened on first use."""

from functools import cached_property

from orchestrator.db.pool import Pool
from orchestrator.db.query import Query, T
from orchestrator.settings import Settings
from orchestrator.storage.location import open_store
from orchestrator.storage.store import Store


class Backend:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.pool = Pool(settings.start_database)
        self._verified = False

    def verify(self) -> None:
        """On a connection of our own, where a missing schema aborts no caller's transaction."""
        if not self._verified:
            self.settings.verify(self.pool)
            self._verified = True

    def run(self, query: Query[T]) -> T:
        self.verify()
        return self.pool.run(query)

    @cached_property
    def store(self) -> Store:
        self.verify()
        return open_store(self.settings.storage_url)
