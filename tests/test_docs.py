"""The manual's samples run as they are written."""

import re
import subprocess
import sys
from dataclasses import replace

import httpx
import psycopg
import pytest
import standardwebhooks
from sqlalchemy import NullPool, create_engine
from sqlalchemy.orm import DeclarativeBase, Mapped, Session, mapped_column

from orchestrator.client.admin import parse_routes
from orchestrator.providers.kinds import KINDS
from orchestrator.server.serving import Service
from orchestrator.testing.direct import Direct
from tests.support.manual import PAGES, ROOT, blocks
from tests.support.receiver import Receiver
from tests.support.samples import routes


def samples(language):
    return [
        pytest.param(sample, id=f"{page.stem}-{number}")
        for page in PAGES
        for number, sample in enumerate(blocks(page, language))
    ]


def python_with(words):
    [sample] = (s.values[0] for s in samples("python") if words in s.values[0])
    return sample


@pytest.mark.parametrize("sample", samples("toml"))
def test_routes_files_are_valid(sample):
    assert parse_routes(sample, ROOT / "tests/kinds/workflows").routes


def test_each_kind_has_an_entry_that_works(simulator, monkeypatch):
    """With its address changed to the simulator's."""
    monkeypatch.chdir(ROOT / "tests/kinds/workflows")
    served = set()
    for sample in blocks(ROOT / "docs/providers.md", "toml"):
        sample = re.sub(r"^(base_url|api_key_env) = .*", "", sample, flags=re.MULTILINE)
        sample = re.sub(r"\[providers\.(\w+)\]", r"\g<0>\nbase_url = '{simulator}/\1/v1'", sample)
        config = simulator.routes(sample)
        for route in config.routes.values():
            for member in (member for member in route.members if not member.requires):
                alone = {"main": route.model_copy(update={"members": [member]})}
                assert Direct(replace(config, routes=alone)).attempt()
                served.add(config.providers[member.provider].kind)
    assert served == set(KINDS) - {"local", "remote"}


@pytest.mark.parametrize("sample", samples("sql"))
def test_sql_runs(sandbox, sample):
    sandbox.worker().process_one(sandbox.client.enqueue("a fox", route="text").id)
    with psycopg.connect(sandbox.database_url) as connection:
        assert connection.execute(sample).fetchall()


# Each of these has a test below. Those of new-kinds.md belong together, and have a module.
FRAGMENTS = ("session.add(order)", "standardwebhooks.Webhook", "create_app()", "class Shouter")


@pytest.mark.parametrize(
    "sample",
    [
        s
        for s in samples("python")
        if not s.id.startswith("new-kinds") and s.values[0] not in map(python_with, FRAGMENTS)
    ],
)
def test_python_runs(sandbox, cli, sample, monkeypatch):
    (cli.cwd / "test_sample.py").write_text(sample)
    for name, value in sandbox.env.items():
        monkeypatch.setenv(name, value)
    if "OpenAI()" in sample:
        monkeypatch.setenv("OPENAI_BASE_URL", f"{cli.serve()[1]}/v1")
        monkeypatch.setenv("OPENAI_API_KEY", sandbox.client.create_key(owner="my-app").secret)
    if "daily_budget" in sample:
        sandbox.apply(routes("a, cost = 0.04"))
    cli.worker()
    runner = ["-m", "pytest"] if "def test_" in sample else []
    command = [sys.executable, *runner, "test_sample.py"]
    printed = subprocess.check_output(command, cwd=cli.cwd, text=True)
    assert re.search("file://|A simulated answer|1 passed|max_running=20", printed)


def test_the_sample_order_commits_with_its_job(sandbox, client):
    class Base(DeclarativeBase):
        pass

    class Order(Base):
        __tablename__ = "orders"
        id: Mapped[int] = mapped_column(primary_key=True)
        prompt: Mapped[str]

    url = sandbox.database_url.replace("postgresql:", "postgresql+psycopg:")
    engine = create_engine(url, poolclass=NullPool)
    Base.metadata.create_all(engine)
    with Session(engine) as session:
        names = {"client": client, "session": session, "order": Order(prompt="a fox")}
        exec(python_with("session.add(order)"), names)
    assert [(job.key, job.prompt) for job in client.list()] == [("order-1", "a fox")]


def test_the_sample_receiver_verifies(sandbox, monkeypatch):
    secret = f"whsec_{'A' * 32}"
    monkeypatch.setenv("HOOK_SECRET", secret)
    with Receiver() as receiver:
        hook = f'[webhooks.app]\nurl = "{receiver.url}/app"\nsecret_env = "HOOK_SECRET"'
        sandbox.apply(routes("a", extra=hook))
        job = sandbox.client.enqueue("a fox")
        with sandbox.working():
            receiver.wait_for(1)
    [got] = receiver.received
    names = {"standardwebhooks": standardwebhooks, "secret": secret}
    names |= {"raw_body": got.body, "headers": got.headers}
    exec(python_with("standardwebhooks.Webhook"), names)
    assert names["event"]["data"]["id"] == job.id


def test_the_sample_mount_serves(sandbox, monkeypatch):
    for name, value in sandbox.env.items():
        monkeypatch.setenv(name, value)
    names = {}
    exec(python_with("create_app()"), names)
    headers = {"authorization": f"Bearer {sandbox.client.create_key(admin=True).secret}"}
    with Service(names["app"]).in_background() as url:
        assert httpx.get(f"{url}/generation/v1/models", headers=headers).json()["data"]


def test_the_sample_model_runs(sandbox, cli):
    (cli.cwd / "mine.py").write_text(python_with("class Shouter"))
    sandbox.apply("""
        providers.gpu = { kind = "local", model = "mine:Shouter", options = { mark = "?" } }
        routes.main = { kind = "text", members = [{ provider = "gpu" }] }
    """)
    assert cli("generate", "a fox", "--local", "gpu").stdout == "A FOX?\n"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]+)#?([^)]*)\)", page.read_text()):
        headings = re.findall(
            r"^#+ (.*)", (page.parent / path).read_text(errors="replace"), re.MULTILINE
        )
        assert anchor in [
            "",
            *(re.sub("[,']", "", heading.lower()).replace(" ", "-") for heading in headings),
        ]
