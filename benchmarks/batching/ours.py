"""The orchestrator on its default settings: a client, PostgreSQL, a worker and its model."""

import os
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

from benchmarks.batching.model import predict
from orchestrator import LocalModel

ROUTES = """
providers.gpu = {{ kind = "local", model = "{model}", devices = ["cpu"], max_batch = {batch} }}
routes.text = {{ kind = "text", members = [{{ provider = "gpu" }}] }}
"""


class Model(LocalModel):
    def generate(self, batch):
        return predict(batch)


@contextmanager
def serving(batch):
    from orchestrator.testing import Databases, Sandbox

    with (
        tempfile.TemporaryDirectory() as folder,
        Databases(Path(folder)) as databases,
        databases.fresh() as url,
        Sandbox(url, f"{folder}/objects") as sandbox,
    ):
        sandbox.apply(ROUTES.format(model=f"{__name__}:Model", batch=batch))
        client = sandbox.client

        def ask(count):
            jobs = client.wait_many(client.enqueue_many([{"prompt": "a fox"}] * count))
            return [job.outputs[0].text for job in jobs]

        command = [sys.executable, "-m", "orchestrator", "worker", "--local", "gpu"]
        env = os.environ | sandbox.env
        with subprocess.Popen(command, env=env, stderr=subprocess.DEVNULL) as worker:
            try:
                yield ask
            finally:
                worker.terminate()
