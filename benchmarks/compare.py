"""Runs the orchestrator and its peers in turn, and prints medians and ratios.

Usage: python -m benchmarks.compare PEERS_PYTHON [ROUNDS] [PATTERN OF NAMES] [SIDES, BY COMMAS]
"""

import re
import sys
from statistics import median

from benchmarks import workloads
from benchmarks.trial import servers, sides
from benchmarks.workloads import killed_worker, throughput

BOTH = ("ours", "baseline")


def by_count(kind, objects_each=0, **counts):
    """A slower side gets fewer jobs, so that each runs for some seconds."""
    return throughput(kind, counts, objects_each), tuple(counts)


TIMED = {
    "1024 px PNG": by_count("png", 2, ours=400, baseline=200, bare=300),
    "1024 px JPEG": by_count("jpeg", 2, ours=600, baseline=300, bare=500),
    "1024 px WebP": by_count("webp", 2, ours=300, baseline=200, bare=200),
    "2048 px PNG": by_count("large", 2, ours=120, baseline=60, bare=80),
    "Text in one piece": by_count("text", ours=20_000, baseline=1000, bare=30_000),
    "Text streamed in 100 pieces": by_count("streamed", ours=5000, baseline=250),
    "Text submitted and polled": by_count("polled", ours=5000, baseline=1000),
    "The queue alone": by_count("nothing", ours=40_000, baseline=4000, pgq=40_000),
    "Enqueue one at a time": (workloads.single_enqueues, BOTH),
    "Enqueue 100,000 at once": (workloads.bulk_enqueue, (*BOTH, "pgq")),
    "Enqueue to provider call when idle": (workloads.idle_latency, BOTH),
    "OpenAI-compatible chat": (workloads.chat, BOTH),
    "Text from a dial-out worker": (workloads.through_a_peer, ("ours",)),
}
# These are mostly waiting or counting, and run once.
STRESSED = {
    "PostgreSQL's time": (workloads.database_time, ("ours",)),
    # LiteLLM opens at most 500 connections to a host, so the baseline would not hold them all.
    "2,000 slow calls in flight": (workloads.slow_calls, ("ours",)),
    "500 image replies at once": (workloads.burst_of_images, BOTH),
    "A 60 s outage": (workloads.outage, BOTH),
    "A killed worker, direct calls": (killed_worker("text"), BOTH),
    "A killed worker, polled jobs": (killed_worker("polled"), BOTH),
}


def row(name, unit, figures):
    ours, theirs = figures.get("ours"), figures.get("baseline")
    ratio = ours and theirs and (ours / theirs if unit.endswith("/s") else theirs / ours)
    cells = [ours, theirs, ratio or None, figures.get("pgq"), figures.get("bare")]
    shown = ("" if cell is None else f"{cell:,.{1 if cell < 100 else 0}f}" for cell in cells)
    return f"| {name}, {unit} | {' | '.join(shown)} |"


def main(peers_python, rounds="3", pattern="", only="ours,baseline,pgq,bare"):
    print("| Work | Orchestrator | Baseline | Times better | PgQueuer | Bare loop |")
    print("|---|---|---|---|---|---|")
    known = sides(peers_python)
    with servers() as measure:
        for name, (workload, names) in (TIMED | STRESSED).items():
            names = [side for side in names if side in only.split(",") and re.search(pattern, name)]
            runs = [
                {side: measure(workload, known[side]) for side in names}
                for _ in range(int(rounds) if name in TIMED else 1)
            ]
            for unit in runs[0][names[0]] if names else ():
                figures = {side: median(run[side][unit] for run in runs) for side in names}
                print(row(name, unit, figures), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
