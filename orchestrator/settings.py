"""Where the database and the store are: arguments first, then the environment."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from orchestrator.db import schema
from orchestrator.db.connection import conninfo_from_url
from orchestrator.db.embedded import Cluster
from orchestrator.db.pool import Pool
from orchestrator.domain.errors import ConfigError
from orchestrator.storage.location import normalise_url

# Recorded in place of a path, so that a home can be moved.
IN_THE_HOME = "the embedded home"


@dataclass(frozen=True)
class Settings:
    conninfo: str = field(repr=False)
    storage_url: str
    # Set where the database is the embedded one.
    home: Path | None

    @classmethod
    def load(
        cls,
        database_url: str | None = None,
        storage_url: str | None = None,
        home: str | os.PathLike[str] | None = None,
        *,
        create: bool = False,
        need_storage: bool = True,
    ) -> Self:
        """Connects to nothing. With `create`, makes the embedded home if it is missing."""
        # A home that is named in code must not be overruled by a production environment.
        if home is None:
            database_url = _setting("ORCHESTRATOR_DATABASE_URL", database_url)
            storage_url = _setting("ORCHESTRATOR_STORAGE_URL", storage_url)
        if database_url is not None:
            if storage_url is None and need_storage:
                raise ConfigError(
                    "ORCHESTRATOR_STORAGE_URL must be set along with the database URL: "
                    "s3://bucket/prefix, or a directory that every process shares"
                )
            return cls(conninfo_from_url(database_url), normalise_url(storage_url or "."), None)

        folder = home_folder(home)
        cluster = cluster_in(folder)
        if create and not cluster.exists:
            _create_home(folder)
        if not cluster.exists:
            raise ConfigError(
                f"there is no database: ORCHESTRATOR_DATABASE_URL is not set, and {folder} holds "
                "no embedded one; set the URL, or run `orchestrator init`"
            )
        return cls(
            cluster.conninfo(), normalise_url(storage_url or str(folder / "objects")), folder
        )

    def start_database(self) -> str:
        """Start the embedded database if it is stopped, and return the connection string."""
        if self.home:
            cluster_in(self.home).start()
        return self.conninfo

    @property
    def store_as_recorded(self) -> str:
        in_home = self.home and self.storage_url == str(self.home / "objects")
        return IN_THE_HOME if in_home else self.storage_url

    def verify(self, pool: Pool) -> None:
        schema.verify(pool, self.store_as_recorded)


def home_folder(given: str | os.PathLike[str] | None = None) -> Path:
    named = _setting("ORCHESTRATOR_HOME", given)
    return Path(named or ".orchestrator").expanduser().resolve()


def cluster_in(home: Path) -> Cluster:
    return Cluster(home / "postgres")


def _create_home(home: Path) -> None:
    try:
        if not home.exists():
            home.mkdir(mode=0o700, parents=True, exist_ok=True)
            (home / ".gitignore").write_text("*\n")
        cluster_in(home).create()
    except OSError as error:
        raise ConfigError(f"cannot create the embedded database: {error}") from error


def _setting(name: str, given: object) -> str | None:
    value = os.environ.get(name) if given is None else given
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if not isinstance(value, str | None):
        raise ConfigError(f"{name} must be given as text, not as {type(value).__name__}")
    # An unset secret in a deployment often arrives as "", and must not mean "use the default".
    if value is not None and not value.strip():
        raise ConfigError(f"{name} is empty")
    return value
