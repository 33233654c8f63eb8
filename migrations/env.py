"""Alembic's entry point. Everything, its version table included, stays in one Postgres schema."""

from logging.config import fileConfig
from typing import Any

from alembic import context
from alembic.util import CommandError
from sqlalchemy import NullPool, create_engine

from orchestrator.db.connection import connect
from orchestrator.db.tables import SCHEMA, metadata
from orchestrator.domain.errors import OrchestratorError
from orchestrator.settings import Settings

# IF NOT EXISTS would still demand the right to create schemas, which a role that was handed
# the schema may lack.
CREATE_SCHEMA = f"""DO $$ BEGIN
    IF to_regnamespace('{SCHEMA}') IS NULL THEN CREATE SCHEMA {SCHEMA}; END IF;
END $$"""


def is_ours(name: str | None, kind: str, parents: Any) -> bool:
    return kind != "schema" or name == SCHEMA


def migrate(**options: Any) -> None:
    context.configure(
        target_metadata=metadata,
        version_table_schema=SCHEMA,
        include_schemas=True,
        include_name=is_ours,
        **options,
    )
    with context.begin_transaction():
        # Taken before the version is read, so a second run at once finds nothing left to do.
        context.execute("SELECT pg_advisory_xact_lock(hashtext('orchestrator.migrate'))")
        # A role named like the schema would otherwise make it Alembic's nameless default.
        context.execute("SET LOCAL search_path = pg_catalog")
        context.execute(CREATE_SCHEMA)
        context.run_migrations()


def migrate_online() -> None:
    conninfo = context.config.attributes.get("conninfo")
    if conninfo is None:  # Run by the alembic command, not by `orchestrator migrate`.
        fileConfig(str(context.config.config_file_name), disable_existing_loggers=False)
        conninfo = Settings.load(need_storage=False).start_database()
    engine = create_engine(
        "postgresql+psycopg://",
        creator=lambda: connect(conninfo),
        isolation_level="READ COMMITTED",
        poolclass=NullPool,
    )
    with engine.connect() as connection:
        connection.dialect.default_schema_name = "pg_catalog"
        migrate(connection=connection)


if context.is_offline_mode():
    migrate(dialect_name="postgresql", dialect_opts={"paramstyle": "named"}, literal_binds=True)
else:
    try:
        migrate_online()
    except OrchestratorError as error:
        if "conninfo" in context.config.attributes:
            raise
        raise CommandError(str(error)) from None
