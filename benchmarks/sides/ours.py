"""The orchestrator, on its default settings."""

import os
import sys
from importlib.metadata import EntryPoint
from pathlib import Path

from common import (
    BUCKET,
    DATABASE,
    IMAGES,
    PROVIDER,
    mark_the_start,
    paced,
    print_seconds_of,
    prompts,
    run_command,
)

from orchestrator import Client
from orchestrator.cli.main import main
from orchestrator.client import admin
from orchestrator.providers import Abilities, Adapter, Answer, ProviderEntry, kinds

os.environ["ORCHESTRATOR_DATABASE_URL"] = DATABASE
os.environ["ORCHESTRATOR_STORAGE_URL"] = f"s3://{BUCKET}"
client = Client()
ROUTES = """
[providers]
streaming = { kind = "openai", base_url = "{provider}" }
whole = { kind = "openai", base_url = "{provider}", stream = false }
fal = { kind = "fal", base_url = "{provider}" }
nothing = { kind = "nothing" }
peers = { kind = "remote" }

[routes]
image = { kind = "image", members = [{ provider = "whole", model = "m" }] }
text = { kind = "text", members = [{ provider = "whole", model = "m" }] }
streamed = { kind = "text", members = [{ provider = "streaming", model = "m" }] }
polled = { kind = "text", members = [{ provider = "fal", model = "some/llm" }] }
nothing = { kind = "text", members = [{ provider = "nothing", model = "m" }] }
remote = { kind = "text", members = [{ provider = "peers" }] }
"""


class NothingEntry(ProviderEntry):
    def abilities(self, kind, member):
        return Abilities(())


class Nothing(Adapter):
    entry_type = NothingEntry

    async def generate(self, call):
        mark_the_start()
        return Answer(texts=["done"])


# As a package's entry point would.
kinds._installed()["nothing"] = EntryPoint("nothing", "__main__:Nothing", kinds.GROUP)


def set_up():
    admin.migrate(client._backend)
    admin.apply(client._backend, admin.parse_routes(ROUTES.replace("{provider}", PROVIDER), Path()))


def work(concurrency=None):
    sys.argv[1:] = ["worker", *(["--concurrency", concurrency] if concurrency else [])]
    main()


def serve(port):
    sys.argv[1:] = ["serve", "--port", port]
    main()


def connect(port):
    os.environ["ORCHESTRATOR_WORKER_KEY"] = client.create_key(worker="peers").secret
    model = ["--model", "echo:Echo", "--device", "cpu", "--max-batch", "32"]
    sys.argv[1:] = ["connect", f"ws://127.0.0.1:{port}", *model]
    main()


def key():
    print(client.create_key(owner="benchmark").secret)


def enqueue_many(kind, count):
    client.list()  # Connected before the clock starts, as the others are.
    route = "image" if kind in IMAGES else kind
    requests = ({"prompt": prompt, "route": route} for prompt in prompts(kind, count))
    print_seconds_of(lambda: client.enqueue_many(requests))


def enqueue_each(kind, count, pause):
    client.list()
    for _ in paced(count, pause):
        client.enqueue("a fox", route=kind)


if __name__ == "__main__":
    run_command(globals())
