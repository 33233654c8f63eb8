"""PgQueuer on asyncpg and uvloop, for jobs that do nothing."""

import time

import asyncpg
import uvloop
from common import DATABASE, mark_the_start, prompts, run_command
from pgqueuer import PgQueuer
from pgqueuer.db import AsyncpgDriver
from pgqueuer.queries import Queries


def connected(command):
    async def run(*arguments):
        await command(AsyncpgDriver(await asyncpg.connect(DATABASE)), *arguments)

    return lambda *arguments: uvloop.run(run(*arguments))


@connected
async def set_up(driver):
    await Queries(driver).install()


@connected
async def work(driver):
    queuer = PgQueuer(driver)

    @queuer.entrypoint("nothing")
    async def nothing(job):
        mark_the_start()

    await queuer.run(batch_size=100)


@connected
async def enqueue_many(driver, kind, count):
    payloads = [prompt.encode() for prompt in prompts(kind, count)]
    started = time.perf_counter()
    await Queries(driver).enqueue([kind] * len(payloads), payloads, [0] * len(payloads))
    print(time.perf_counter() - started)


if __name__ == "__main__":
    run_command(globals())
