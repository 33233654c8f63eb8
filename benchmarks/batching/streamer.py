"""service-streamer, with its model in a process of its own."""

from contextlib import contextmanager

from service_streamer import Streamer

from benchmarks.batching.model import predict


@contextmanager
def serving(batch, max_latency):
    streamer = Streamer(predict, batch_size=batch, max_latency=float(max_latency))
    try:
        yield lambda count: streamer.submit(["a fox"] * count).result()
    finally:
        streamer.destroy_workers()
