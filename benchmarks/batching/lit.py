"""LitServe, asked over HTTP by as many callers as fill four batches."""

import asyncio
import os
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager

import aiohttp
import litserve

from benchmarks.batching.model import predict


class Api(litserve.LitAPI):
    def predict(self, items):
        return predict(items)


@contextmanager
def serving(batch, batch_timeout):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [sys.executable, "-m", __name__, str(port), str(batch), batch_timeout]
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(command, process_group=0, **quiet) as server, asyncio.Runner() as runner:
        try:
            session = runner.run(connect(port))
            yield lambda count: runner.run(ask(session, count, batch * 4))
            runner.run(session.close())
        finally:
            os.killpg(server.pid, signal.SIGKILL)


async def connect(port):
    connector = aiohttp.TCPConnector(limit=0)
    session = aiohttp.ClientSession(f"http://127.0.0.1:{port}", connector=connector)
    async with asyncio.timeout(60):
        while True:
            try:
                await ask(session, 1, 1)
            except aiohttp.ClientError:
                await asyncio.sleep(0.2)
            else:
                return session


async def ask(session, count, callers):
    results, left = [], iter(range(count))

    async def call():
        for _ in left:
            async with session.post("/predict", json={"input": "a fox"}) as response:
                response.raise_for_status()
                results.append(await response.json())

    await asyncio.gather(*(call() for _ in range(min(count, callers))))
    return results


if __name__ == "__main__":
    api = Api(max_batch_size=int(sys.argv[2]), batch_timeout=float(sys.argv[3]))
    litserve.LitServer(api, accelerator="cpu", fast_queue=True).run(
        host="127.0.0.1", port=int(sys.argv[1]), log_level="error", generate_client_file=False
    )
