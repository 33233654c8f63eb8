"""A backend for gunicorn's --preload, whose clients are made, and perhaps used, before the fork."""

import asyncio
import gc
import json
import os
from pathlib import Path

from orchestrator import AsyncClient, Client, InvalidRequest
from tests.support.samples import left_half_mask, picture

client, async_client = Client(), AsyncClient()
EDIT = {"route": "image", "inputs": [picture()], "mask": left_half_mask()}


def use_both():
    """Between them: the pool, the listener, the store, the threads and libvips."""
    try:
        client.enqueue("damaged", route="image", inputs=[picture()[:-30]])
    except InvalidRequest as error:
        refusal = str(error)
    job = client.wait(client.enqueue(f"for {os.getpid()}", **EDIT).id, 60)
    images = client.read(job.outputs[0]), asyncio.run(use_async())
    return {"pid": os.getpid(), "refusal": refusal, "starts": [i[1:4].decode() for i in images]}


async def use_async():
    job = await async_client.enqueue(f"for {os.getpid()}", **EDIT)
    return await async_client.read((await async_client.wait(job.id, 60)).outputs[0])


def app(environ, start_response):
    answer = use_both()
    gc.collect()  # It closes the copies of the parent's idle sockets to the store.
    start_response("200 OK", [("content-type", "application/json")])
    return [json.dumps(answer).encode()]


def on_reload(arbiter):
    """As gunicorn's configuration, this file has SIGHUP use the clients in the parent."""
    Path("parent.json").write_text(json.dumps(use_both()))


if os.environ["USE_BEFORE_THE_FORK"]:
    use_both()
