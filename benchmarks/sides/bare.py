"""Our libraries in a loop, 32 jobs at once, with no queue, no failover and no records."""

import asyncio
import time

import aiohttp
import pybase64
import uvloop
from common import BUCKET, IMAGES, PROVIDER, prompts, run_command
from pydantic_core import from_json

from orchestrator.storage import images
from orchestrator.storage.location import open_store
from orchestrator.storage.quick_png import QuickPng

store, quick = open_store(f"s3://{BUCKET}"), QuickPng()


def keep(name, data):
    info, thumbnail = images.decode(data, quick)
    store.put(name, data, info.mime_type)
    store.put(f"{name}.webp", thumbnail, "image/webp")


async def take_turns(session, kind, jobs):
    path = "images/generations" if kind in IMAGES else "chat/completions"
    for prompt in jobs:
        async with session.post(f"{PROVIDER}/{path}", json={"prompt": prompt}) as response:
            answer = from_json(await response.read())
        if kind in IMAGES:
            await asyncio.to_thread(keep, prompt, pybase64.b64decode(answer["data"][0]["b64_json"]))
        else:
            assert answer["choices"][0]["message"]["content"]


async def run_all(kind, count):
    jobs = prompts(kind, count)
    async with aiohttp.ClientSession() as session:
        await asyncio.gather(*(take_turns(session, kind, jobs) for _ in range(32)))


def run(kind, count):
    """Prints the time when it has finished."""
    uvloop.run(run_all(kind, count))
    print(time.time())


if __name__ == "__main__":
    run_command(globals())
