"""Enqueue inside the caller's transaction, whichever library holds it."""

import asyncio
from contextlib import asynccontextmanager, contextmanager

import django
import psycopg
import pytest
from django.conf import settings as django_settings
from django.db.utils import ConnectionHandler
from psycopg.conninfo import conninfo_to_dict
from psycopg.rows import dict_row
from sqlalchemy import NullPool, create_engine
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine
from sqlalchemy.orm import Session, scoped_session, sessionmaker

from orchestrator import AsyncClient, InvalidRequest, KeyConflict, NotFound
from tests.support.samples import picture, routes

PROMPT = "100% a :fox, it's %(prompt)s 🦊"


@contextmanager
def connected(kind, url):
    if kind == "psycopg":
        with psycopg.connect(url, row_factory=dict_row) as connection:
            yield connection
    elif kind == "django":
        if not django_settings.configured:
            django_settings.configure()
            django.setup()
        parts = conninfo_to_dict(url)
        database = {"NAME": parts["dbname"], "USER": parts["user"], "HOST": parts["host"]}
        database |= {"ENGINE": "django.db.backends.postgresql", "AUTOCOMMIT": False}
        connection = ConnectionHandler({"default": database})["default"]
        yield connection
        connection.close()
    else:
        driver, wrapper = kind.split()
        engine = create_engine(url.replace("://", f"+{driver}://"), poolclass=NullPool)
        opening = {"Session": Session, "Connection": type(engine).connect}
        if wrapper == "scoped_session":
            yield scoped_session(sessionmaker(engine))
        else:
            with opening[wrapper](engine) as connection:
                yield connection


@asynccontextmanager
async def connected_async(kind, url):
    if kind == "psycopg":
        async with await psycopg.AsyncConnection.connect(url) as connection:
            yield connection
    else:
        driver, wrapper = kind.split()
        engine = create_async_engine(url.replace("://", f"+{driver}://"), poolclass=NullPool)
        async with AsyncSession(engine) if wrapper == "Session" else engine.connect() as connection:
            yield connection


@pytest.mark.parametrize(
    "kind",
    [
        *("psycopg", "django", "psycopg Session", "psycopg Connection"),
        *("psycopg2 Session", "psycopg2 scoped_session"),
    ],
)
def test_a_job_rolls_back_or_commits_with_the_caller(sandbox, sql, kind):
    client = sandbox.client
    with connected(kind, sandbox.database_url) as connection:
        client.enqueue("rolled back", route="text", key="k", connection=connection)
        connection.rollback()
        assert client.list() == sql("SELECT id FROM orchestrator.queue") == []

        job = client.enqueue(PROMPT, route="text", key="k", connection=connection)
        for refused in (
            {"route": "nope"},
            {"route": "text", "key": "k"},
            {"metadata": {"a": "\0"}},
        ):
            with pytest.raises(InvalidRequest):
                client.enqueue("refused", connection=connection, **refused)
        with pytest.raises(NotFound, match="committed"):
            client.wait(job.id)
        connection.commit()
    assert [job.prompt for job in client.list()] == [PROMPT]


@pytest.mark.parametrize(
    "kind", ["psycopg", "asyncpg Session", "asyncpg Connection", "psycopg Session"]
)
def test_the_same_with_asyncio(sandbox, kind):
    async def enqueue():
        async with (
            AsyncClient(sandbox.database_url, sandbox.storage_url) as client,
            connected_async(kind, sandbox.database_url) as connection,
        ):
            await client.enqueue("rolled back", route="text", connection=connection)
            await connection.rollback()
            await client.enqueue(
                PROMPT, route="image", key="k", inputs=[picture()], connection=connection
            )
            with pytest.raises(KeyConflict):
                await client.enqueue("refused", route="text", key="k", connection=connection)
            with pytest.raises(TypeError, match="needs AsyncClient"):
                sandbox.client.enqueue("refused", route="text", connection=connection)
            await connection.commit()

    asyncio.run(enqueue())
    sandbox.drain()
    assert [(job.prompt, job.status) for job in sandbox.client.list()] == [(PROMPT, "succeeded")]


def test_an_open_transaction_blocks_nobody(sandbox):
    client = sandbox.client
    with psycopg.connect(sandbox.database_url) as connection:
        held = client.enqueue("held", route="text", owner="u1", key="a", connection=connection)
        other = client.enqueue("other", route="text", owner="u1", key="b")
        sandbox.apply(routes("simulated"))
        sandbox.drain()
        assert client.get(other.id).status == "succeeded"
    sandbox.drain()
    assert client.get(held.id).status == "succeeded"


def test_enqueue_leaves_the_callers_settings_alone(sandbox):
    with psycopg.connect(sandbox.database_url) as connection:
        before = set(connection.execute("SHOW ALL"))
        sandbox.client.enqueue("a fox", route="text", connection=connection)
        assert set(connection.execute("SHOW ALL")) >= before  # PL/pgSQL adds its own.


def test_plain_sql_has_the_librarys_rules(sandbox, sql):
    call = """SELECT orchestrator.enqueue('image', %s, owner => 'u1', key => 'k',
                                          params => '{"n": 2}')::text AS id"""
    [row] = sql(call, "a fox")
    assert sandbox.client.enqueue("a fox", route="image", owner="u1", key="k", n=2).id == row["id"]
    with pytest.raises(psycopg.errors.UniqueViolation):
        sql(call, "a hare")
    with pytest.raises(psycopg.errors.InvalidParameterValue, match="unknown route 'video'"):
        sql("SELECT orchestrator.enqueue('video', 'a fox')")
    sql("SELECT orchestrator.enqueue('text', 'a fox')")
    assert sql("SELECT route, queued, running FROM orchestrator.queue_depth ORDER BY 1") == [
        {"route": "image", "queued": 1, "running": 0},
        {"route": "text", "queued": 1, "running": 0},
    ]
    sandbox.drain()
    assert len(sandbox.client.get(row["id"]).outputs) == 2
    assert sql("SELECT owner, route, outcome FROM orchestrator.attempts ORDER BY 1") == [
        {"owner": "default", "route": "text", "outcome": "succeeded"},
        {"owner": "u1", "route": "image", "outcome": "succeeded"},
    ]
