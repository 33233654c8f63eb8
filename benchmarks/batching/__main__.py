"""Runs the orchestrator and other batching servers in turn, on the same model.

Usage: python -m benchmarks.batching PEERS_PYTHON [ROUNDS]
"""

import subprocess
import sys
from statistics import median

BATCHES = (8, 32)
PEERS = {
    "service-streamer, `max_latency` 10 ms": ("streamer", "0.01"),
    "service-streamer, `max_latency` 1 ms": ("streamer", "0.001"),
    "LitServe, `batch_timeout` 10 ms": ("lit", "0.01"),
    "LitServe, `batch_timeout` 0": ("lit", "0"),
}


def measure(python, side, batch, *settings):
    command = [python, "-m", "benchmarks.batching.measure", side, str(batch), *settings]
    return [float(figure) for figure in subprocess.check_output(command).split()]


def main(peers_python, rounds="3"):
    sides = {"Orchestrator": (sys.executable, "ours")}
    sides |= {name: (peers_python, *side) for name, side in PEERS.items()}
    runs = {(name, batch): [] for name in sides for batch in BATCHES}
    for _ in range(int(rounds)):
        for name, batch in runs:
            python, side, *settings = sides[name]
            runs[name, batch].append(measure(python, side, batch, *settings))
    shares = " | ".join(f"Of the limit, batches of {batch}" for batch in BATCHES)
    print(f"| Server | {shares} | Added to a lone request |\n|---|---|{'---|' * len(BATCHES)}")
    for name in sides:
        shares = (median(share for share, _ in runs[name, batch]) for batch in BATCHES)
        lone = median(lone for batch in BATCHES for _, lone in runs[name, batch])
        print(f"| {name} | {' | '.join(f'{share:.1f}%' for share in shares)} | {lone:.1f} ms |")


if __name__ == "__main__":
    main(*sys.argv[1:])
