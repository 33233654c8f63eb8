"""Times one side, in that side's own Python. Prints its share of the limit, and the added times."""

import sys
import time
from importlib import import_module
from statistics import median

from benchmarks.batching.model import predict

LONE_REQUESTS = 200
PAUSES = (0, 0.05)
BATCHES = 400


def limit(batch):
    """Items a second, where the model is called in a loop with nothing in between."""
    began = time.monotonic()
    for _ in range(50):
        predict([None] * batch)
    return 50 * batch / (time.monotonic() - began)


def added_ms(ask, pause=0):
    time.sleep(pause)
    sent = time.monotonic()
    [result] = ask(1)
    took = time.monotonic() - sent
    began, ended = map(float, result.split())
    return 1000 * (took - (ended - began))


def per_second(ask, count):
    """From the start of the first batch until the caller has the last result."""
    results = ask(count)
    received = time.monotonic()
    assert len(results) == count
    return count / (received - min(float(result.split()[0]) for result in results))


def main(side, batch, *settings):
    batch = int(batch)
    most = limit(batch)
    with import_module(f"benchmarks.batching.{side}").serving(batch, *settings) as ask:
        ask(1)  # It waits until the model is loaded.
        lone = [median(added_ms(ask, pause) for _ in range(LONE_REQUESTS)) for pause in PAUSES]
        ask(batch * 4)
        share = 100 * per_second(ask, batch * BATCHES) / most
    print(share, *lone)


if __name__ == "__main__":
    main(*sys.argv[1:])
