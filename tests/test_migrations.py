import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest
from alembic.config import Config
from alembic.script import ScriptDirectory
from sqlalchemy import NullPool, create_engine

from orchestrator.db import schema, tables
from orchestrator.db.binaries import find_binaries

SHAPE = """
    SELECT concat_ws(' ', table_name, ordinal_position, column_name, udt_name, is_nullable,
                     column_default, collation_name)
    FROM information_schema.columns JOIN information_schema.tables USING (table_schema, table_name)
    WHERE table_schema = 'orchestrator' AND table_type = 'BASE TABLE'
    UNION SELECT indexdef FROM pg_indexes WHERE schemaname = 'orchestrator'
    UNION SELECT conname || ' ' || pg_get_constraintdef(oid) FROM pg_constraint
          WHERE connamespace = 'orchestrator'::regnamespace"""
CONTENTS = """
    SELECT relname FROM pg_class WHERE relnamespace = 'orchestrator'::regnamespace
    UNION SELECT proname FROM pg_proc WHERE pronamespace = 'orchestrator'::regnamespace"""


@pytest.fixture
def empty(orchestrator_databases):
    with orchestrator_databases.fresh(migrated=False) as url:
        yield url


def column(url, statement):
    with psycopg.connect(url) as connection:
        cursor = connection.execute(statement)
        return {row[0] for row in cursor} if cursor.description else None


def alembic(url, *arguments):
    command = [sys.executable, "-m", "alembic", "-c", schema.alembic_ini(), *arguments]
    env = os.environ | ({"ORCHESTRATOR_DATABASE_URL": url} if url else {})
    return subprocess.run(command, env=env, capture_output=True, text=True)


def test_the_migrations_equal_the_declared_tables(sandbox, empty):
    column(empty, "CREATE SCHEMA orchestrator")
    engine = create_engine(empty.replace("://", "+psycopg://"), poolclass=NullPool)
    tables.metadata.create_all(engine)
    migrated = {
        line for line in column(sandbox.database_url, SHAPE) if "alembic_version" not in line
    }
    assert len(migrated) > 100
    assert column(empty, SHAPE) == migrated
    checked = alembic(sandbox.database_url, "check")
    assert checked.returncode == 0, checked.stdout + checked.stderr


def test_the_code_expects_the_newest_revision():
    assert ScriptDirectory.from_config(Config(schema.alembic_ini())).get_heads() == [
        schema.REVISION
    ]


def test_up_and_down_leave_a_host_applications_alembic_alone(empty):
    column(empty, "CREATE TABLE public.alembic_version AS SELECT 'host' AS version_num")
    assert alembic(empty, "upgrade", "head").returncode == 0
    assert "enqueue" in column(empty, CONTENTS)
    assert alembic(empty, "check").returncode == 0
    assert alembic(empty, "downgrade", "base").returncode == 0
    assert column(empty, CONTENTS) == {"alembic_version", "alembic_version_pkc"}
    assert alembic(empty, "upgrade", "head").returncode == 0
    assert column(empty, "SELECT * FROM public.alembic_version") == {"host"}


def test_the_sql_script_builds_the_same_schema(sandbox, empty):
    script = alembic(None, "upgrade", "head", "--sql").stdout
    psql = [find_binaries() / "psql", "--no-psqlrc", "--set=ON_ERROR_STOP=1", empty]
    subprocess.run(psql, input=script, text=True, check=True, capture_output=True)
    bodies = """SELECT pg_get_functiondef(oid) FROM pg_proc
                WHERE pronamespace = 'orchestrator'::regnamespace"""
    for statement in (SHAPE, bodies, "SELECT * FROM orchestrator.alembic_version"):
        assert column(empty, statement) == column(sandbox.database_url, statement)


def test_migrations_are_safe_when_run_at_once(empty):
    with ThreadPoolExecutor(4) as threads:
        runs = list(threads.map(lambda _: alembic(empty, "upgrade", "head"), range(4)))
    assert [run.returncode for run in runs] == [0] * 4
    assert sum("Running upgrade" in run.stderr for run in runs) == 1


def test_only_migrate_changes_an_external_database(empty, bare_cli, tmp_path):
    bare_cli.env = {"ORCHESTRATOR_DATABASE_URL": empty, "ORCHESTRATOR_STORAGE_URL": str(tmp_path)}
    bare_cli("init")
    for command in (["apply", "routes.toml"], ["worker"], ["list"]):
        [line] = bare_cli(*command, code=2).stderr.splitlines()
        assert "run `orchestrator migrate`" in line
    bare_cli("migrate")
    bare_cli("apply", "routes.toml")
    column(empty, "UPDATE orchestrator.alembic_version SET version_num = '9999'")
    assert "newer than this program" in bare_cli("migrate", code=2).stderr


def test_a_role_that_owns_only_the_schema_can_migrate(empty, bare_cli, tmp_path):
    column(empty, "CREATE ROLE limited LOGIN")
    env = {"ORCHESTRATOR_DATABASE_URL": empty.replace("//orchestrator@", "//limited@")}
    bare_cli.env = env | {"ORCHESTRATOR_STORAGE_URL": str(tmp_path)}
    assert "permission denied" in bare_cli("migrate", code=1).stderr
    column(empty, "CREATE SCHEMA orchestrator AUTHORIZATION limited")
    assert bare_cli("migrate").stderr == "Migrated.\n"
