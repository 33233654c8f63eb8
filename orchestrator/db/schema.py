"""Migrates a database, and checks that it suits this process."""

from pathlib import Path

from orchestrator.db.pool import Pool
from orchestrator.db.query import Query, first, nothing
from orchestrator.domain.errors import ConfigError, DatabaseError

REVISION = "0001"


def migrate(conninfo: str) -> None:
    from alembic import command
    from alembic.config import Config
    from sqlalchemy.exc import DBAPIError

    config = Config(alembic_ini(), attributes={"conninfo": conninfo})
    try:
        command.upgrade(config, "head")
    except DBAPIError as error:
        cause = str(error.orig).partition("\n")[0]
        raise DatabaseError(f"the migration failed and changed nothing: {cause}") from error


def alembic_ini() -> Path:
    package = Path(__file__).parents[1]
    # Inside the package in a wheel, and beside it in a checkout.
    return next(
        path for path in (p / "alembic.ini" for p in (package, package.parent)) if path.exists()
    )


def revision(pool: Pool) -> str | None:
    """The database's revision. Raises if a later version of the orchestrator made it."""
    if not pool.run(Query("SELECT to_regclass('orchestrator.alembic_version') IS NOT NULL", first)):
        return None
    found: str | None = pool.run(Query("SELECT * FROM orchestrator.alembic_version", first))
    if found and found > REVISION:
        raise ConfigError(
            f"the database schema ({found}) is newer than this program's ({REVISION}); "
            "upgrade the generation-orchestrator package"
        )
    return found


def check_revision(pool: Pool) -> None:
    found = revision(pool)
    if found != REVISION:
        state = "is out of date" if found else "is missing"
        raise ConfigError(f"the orchestrator's database schema {state}; run `orchestrator migrate`")


def verify(pool: Pool, storage_url: str) -> None:
    """Refuse an outdated schema, and a store other than the one that the first process named."""
    check_revision(pool)
    read = Query("SELECT storage_url FROM orchestrator.installation", first)
    record = Query(
        """INSERT INTO orchestrator.installation VALUES (true, %(url)s, orchestrator.new_stamp())
           ON CONFLICT DO NOTHING RETURNING storage_url""",
        first,
        {"url": storage_url},
    )
    recorded = pool.run(read) or pool.run(record) or pool.run(read)
    if recorded != storage_url:
        raise ConfigError(
            f"this database keeps its objects in {recorded}, but this process was given "
            f"{storage_url}; correct ORCHESTRATOR_STORAGE_URL (until the first job, "
            "`orchestrator migrate` records a new one; after a restore, `orchestrator restored`)"
        )


def forget_unused_store(pool: Pool) -> None:
    """So that a mistyped bucket can be corrected, while nothing depends on it."""
    sql = """DELETE FROM orchestrator.installation
             WHERE NOT EXISTS (SELECT FROM orchestrator.generations)
               AND NOT EXISTS (SELECT FROM orchestrator.workers
                               WHERE NOT stopped AND seen_at > now() - interval '1 min')"""
    pool.run(Query(sql, nothing))
