"""What goes wrong, and when. Each part of the world has a seeded sequence of its own."""

import os
import random
import signal
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial

import psycopg

from tests.chaos.terms import KINDS, LEASE

# What marks a claim, a result, a remote job's id and an enqueue on the wire.
_STATEMENTS = (b'"choices"', b'"outcome"', b'"remote_job"', b'"prompt"')
_faults_at, _counting = Counter(), threading.Lock()


@dataclass
class Fault:
    kind: str
    # None where it strikes all alike.
    machine: str | None
    began: float
    ended: float


def kill(world, machine, chance):
    machine.killed.add(machine.worker.pid)
    machine.worker.kill()
    machine.start_worker()


def restart(world, machine, chance):
    machine.worker.terminate()
    machine.start_worker()


def freeze(world, machine, chance):
    """Briefly, or until the worst moment: while another worker is running one of its jobs."""
    machine.worker.send_signal(signal.SIGSTOP)
    deadline = time.monotonic() + chance.choice([LEASE / 3, LEASE * 2, LEASE * 2])
    began = time.time()
    while time.monotonic() < deadline and not _was_replaced(world, machine.worker.pid, began):
        time.sleep(0.1)
    machine.worker.send_signal(signal.SIGCONT)


def _was_replaced(world, pid, since):
    with suppress(psycopg.OperationalError):
        return world.sql(
            """SELECT true FROM orchestrator.leases l JOIN orchestrator.calls c
               ON c.generation_id = l.id AND c.number = l.attempts - 1
               WHERE c.worker LIKE %s AND c.outcome = 'unknown'
                 AND l.started_at > to_timestamp(%s)""",
            f"%-{pid}-%",
            since,
        )


def partition(world, machine, chance):
    _interfere([machine.database], chance, LEASE * 2)


def lose_database(world, chance):
    _interfere([machine.database for machine in world.machines], chance, LEASE * 2)


def crash_postgres(world, chance):
    world.cluster.stop("immediate")
    time.sleep(chance.uniform(0, LEASE * 1.5))
    world.cluster.start()


def crash_backend(world, chance):
    """PostgreSQL then ends every session and recovers, with no restart of the server itself."""
    [[pid]] = world.sql("SELECT pid FROM pg_stat_activity WHERE backend_type = 'walwriter'")
    os.kill(pid, signal.SIGKILL)


def lose_answers(world, chance):
    """Each loses the answer to a statement that has committed."""
    for _ in range(5):
        for machine in world.machines:
            machine.database.lose_answer(chance.choice(_STATEMENTS[:-1]))
        world.web.database.lose_answer(chance.choice([_STATEMENTS[-1], b"COMMIT"]))
        time.sleep(0.5)


def lose_store(world, chance):
    proxies = [machine.store for machine in (*world.machines, world.web)]
    _interfere(chance.sample(proxies, chance.choice([1, len(proxies)])), chance, LEASE * 1.5)


def lose_uploads_answers(world, chance):
    for machine in (*world.machines, world.web):
        machine.store.lose_answer(b"", answer=b"ETag")


def provider_outage(world, chance):
    world.providers.down.add(chance.choice(list(KINDS)))
    time.sleep(chance.uniform(1, 8))
    world.providers.down.clear()


def _interfere(proxies, chance, longest):
    how = chance.choice(["cut", "stall", "stall both ways", "silence"])
    with _counting:
        _faults_at.update(proxies)
        for proxy in proxies:
            proxy.stall(requests=True) if how == "stall both ways" else getattr(proxy, how)()
    time.sleep(chance.uniform(0.5, longest))
    with _counting:
        _faults_at.subtract(proxies)
        # Letting one worker out of everyone's outage would be a partition that is in no log.
        for proxy in (proxy for proxy in proxies if not _faults_at[proxy]):
            proxy.mend()


_OF_WORKERS = (kill, kill, freeze, freeze, partition, restart)
_OF_THE_REST = {
    "database": (crash_postgres, crash_backend, lose_database, lose_database, lose_answers),
    "store": (lose_store, lose_uploads_answers),
    "providers": (provider_outage,),
}


@contextmanager
def striking(world, seed, only=None):
    """Gives the list that faults are logged in. `only` names the kinds to keep to."""
    log, over = [], threading.Event()

    def keep_striking(name, kinds, machine=None):
        chance = random.Random(f"{seed} {name}")
        kinds = [kind for kind in kinds if not only or kind.__name__ in only]
        act = partial(_strike, log, world, machine)
        # Dealt like cards, so that even a short run meets most kinds.
        while kinds:
            for kind in chance.sample(kinds, len(kinds)):
                if over.wait(chance.uniform(2, 16)):
                    return
                act(kind, random.Random(chance.random()))

    world.stack.enter_context(_noting_starvation(log))
    with ThreadPoolExecutor(len(world.machines) + len(_OF_THE_REST)) as threads:
        running = [threads.submit(keep_striking, *each) for each in _OF_THE_REST.items()]
        running += [threads.submit(keep_striking, m.name, _OF_WORKERS, m) for m in world.machines]
        try:
            yield log
        finally:
            over.set()
    for each in running:
        each.result()


@contextmanager
def _noting_starvation(log):
    over = threading.Event()

    def watch():
        while (began := time.monotonic()) and not over.wait(0.05):
            if time.monotonic() - began > 0.5:
                log.append(Fault("starvation", None, began, time.monotonic()))

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield
    finally:
        over.set()


def _strike(log, world, machine, kind, chance):
    began = time.monotonic()
    kind(world, machine, chance) if machine else kind(world, chance)
    log.append(Fault(kind.__name__, machine and machine.name, began, time.monotonic()))
