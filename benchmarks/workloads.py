"""What is measured. Each checks that the work was really done, and gives its figures by name."""

import asyncio
import time
from contextlib import ExitStack
from pathlib import Path
from statistics import median, quantiles

import aiohttp
import psycopg
import uvloop

from benchmarks.trial import WARM_UP
from tests.support.s3 import free_port, wait_until_serving

CHAT = {"model": "text", "messages": [{"role": "user", "content": "a fox"}]}
CALLERS = 64


def throughput(kind, counts, objects_each=0):
    """From the first call, which leaves start-up out, to the last job's end."""

    def workload(trial):
        count = counts[trial.side.name]
        if trial.side.name == "bare":
            [finished] = trial.run("run", kind, count)
        else:
            trial.run("enqueue_many", kind, count)
            with trial.running("work"):
                finished = trial.wait()
            assert trial.succeeded() == count
        calls = trial.calls()
        assert len(calls) == (1 if kind == "nothing" else count)
        assert trial.objects() == objects_each * count
        return {"jobs/s": count / (finished - calls[0][0])}

    return workload


def single_enqueues(trial):
    times = trial.run("enqueue_each", "text", 3001, 0)
    assert trial.sql(trial.side.queued) == 3001
    return {"jobs/s": 3000 / (times[-1] - times[0])}


def bulk_enqueue(trial):
    [seconds] = trial.run("enqueue_many", "text", 100_000)
    assert trial.sql(trial.side.queued) == 100_000
    return {"jobs/s": 100_000 / seconds}


def idle_latency(trial):
    with trial.warm_worker():
        sent = trial.run("enqueue_each", "text", 200, 0.05)
        trial.wait()
    assert trial.succeeded() == 200 + WARM_UP
    took = [1000 * (called - at) for at, (called, _) in zip(sent, trial.calls(), strict=True)]
    return {"median, ms": median(took), "99th percentile, ms": quantiles(took, n=100)[98]}


def chat(trial):
    count, port = 4000 if trial.side.name == "ours" else 1200, free_port()
    with ExitStack() as stack:
        server = stack.enter_context(trial.running("serve", port))
        if trial.side.name == "ours":
            stack.enter_context(trial.running("work"))
        wait_until_serving(server, f"http://127.0.0.1:{port}/openapi.json")
        url, key = f"http://127.0.0.1:{port}/v1/chat/completions", trial.output_of("key")
        uvloop.run(_ask(url, key, 5 * CALLERS, CALLERS))
        trial.calls()
        together, alone = (
            uvloop.run(_ask(url, key, *load)) for load in ((count, CALLERS), (100, 1))
        )
    assert len(trial.calls()) == count + 100
    return {"requests/s": count / together, "one at a time, ms": alone * 10}


async def _ask(url, key, count, callers):
    """Gives the seconds that it took."""
    turns, started = iter(range(count)), time.perf_counter()

    async def caller(session):
        for _ in turns:
            async with session.post(url, json=CHAT) as response:
                assert (await response.json())["choices"][0]["message"]["content"]

    async with aiohttp.ClientSession(headers={"authorization": f"Bearer {key}"}) as session:
        await asyncio.gather(*(caller(session) for _ in range(callers)))
    return time.perf_counter() - started


def database_time(trial):
    """PostgreSQL's own count, which leaves commits out. The claim's share is under one lock."""
    with psycopg.connect(trial.database, autocommit=True) as connection:
        connection.execute(f"ALTER DATABASE {connection.info.dbname} SET track_functions = pl")
    throughput("nothing", {"ours": 40_000})(trial)
    total = "SELECT sum(total_time) / 40 FROM pg_stat_user_functions WHERE funcname IN ({})"
    parts = {"enqueue": "'enqueue_many'", "claim": "'claim', 'load_work'", "result": "'settle'"}
    return {f"{part}, µs a job": trial.sql(total.format(names)) for part, names in parts.items()}


def through_a_peer(trial):
    port = free_port()
    with trial.running("serve", port), trial.running("connect", port):
        trial.run("enqueue_many", "remote", WARM_UP)
        trial.wait()
        trial.run("enqueue_many", "remote", 10_000)
        trial.wait()
        took = trial.sql("""SELECT date_part('epoch', max(finished_at) - min(finished_at))
            FROM (SELECT * FROM orchestrator.jobs ORDER BY id DESC LIMIT 10000) timed""")
        trial.run("enqueue_each", "remote", 50, 0.05)
        trial.wait()
    assert trial.succeeded() == WARM_UP + 10_050
    lone = trial.sql("""SELECT percentile_cont(0.5) WITHIN GROUP (
                            ORDER BY date_part('epoch', finished_at - created_at) * 1000)
                        FROM (SELECT * FROM orchestrator.jobs ORDER BY id DESC LIMIT 50) last""")
    return {"jobs/s": 10_000 / took, "one at a time, ms": lone}


def slow_calls(trial):
    trial.set(delay=30)
    figures, calls = _all_in_flight(trial, "text", 2000)
    assert calls[-1][0] - calls[0][0] < 30
    return figures


def burst_of_images(trial):
    trial.set(gather=500)
    figures, _ = _all_in_flight(trial, "png", 500)
    assert trial.objects() == 1000
    return figures


def _all_in_flight(trial, kind, count):
    """One call for each job also shows that no lease was lost."""
    trial.run("enqueue_many", kind, count)
    connections, peaks = [], {}
    with trial.running("work", count) as worker:

        def look():
            peaks.update(_peak_megabytes(worker.pid))
            connections.append(
                trial.sql("""SELECT count(*) - 2 FROM pg_stat_activity
                WHERE datname = current_database() AND backend_type = 'client backend'""")
            )
            time.sleep(0.5)

        trial.wait(look)
        look()
    calls = trial.calls()
    assert trial.succeeded() == len(calls) == count
    return {"peak MB": sum(peaks.values()), "database connections": max(connections)}, calls


def _peak_megabytes(pid):
    """By process, for the worker and its children."""
    children = [
        c for task in Path(f"/proc/{pid}/task").glob("*/children") for c in task.read_text().split()
    ]
    for each in (str(pid), *children):
        yield (
            each,
            int(Path(f"/proc/{each}/status").read_text().partition("VmHWM:")[2].split()[0]) / 1000,
        )


def outage(trial):
    """Ten jobs a second for 62 s. The provider is down from the 3rd second to the 63rd."""
    with trial.warm_worker(), trial.running("enqueue_each", "text", 620, 0.1) as load:
        time.sleep(3)
        trial.set(down=1)
        time.sleep(60)
        trial.set(down=0)
        back = time.time()
        load.wait()
        finished = trial.wait()
    return {
        "failed jobs": 620 + WARM_UP - trial.succeeded(),
        "wasted calls": sum(refused for _, refused in trial.calls()),
        "seconds to catch up": finished - back,
    }


def killed_worker(kind):
    """Ten jobs a second for 10 s, of 2 s each. Half way, their worker is killed and replaced."""

    def workload(trial):
        with trial.warm_worker() as worker:
            trial.set(delay=2)
            with trial.running("enqueue_each", kind, 100, 0.1) as load:
                time.sleep(5)
                worker.kill()
                killed = time.time()
                with trial.running("work"):
                    load.wait()
                    finished = trial.wait()
        assert trial.succeeded() == 100 + WARM_UP
        return {
            "seconds to the last job's end": finished - killed,
            "calls paid twice": len(trial.calls()) - 100,
        }

    return workload
