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
    headings = ["Server", *(f"Saturated, batches of {batch}" for batch in BATCHES)]
    headings += ["Lone request", "Lone, after 50 ms idle"]
    print(f"| {' | '.join(headings)} |\n|{'---|' * len(headings)}")
    for name in sides:
        cells = [f"{median(run[0] for run in runs[name, batch]):.1f}%" for batch in BATCHES]
        _, *lone = zip(*(run for batch in BATCHES for run in runs[name, batch]), strict=True)
        cells += [f"{median(times):.1f} ms" for times in lone]
        print(f"| {name} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main(*sys.argv[1:])
