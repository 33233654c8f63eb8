"""`make chaos`: one seeded run, and the checker's verdict."""

import argparse
import pickle
import secrets
import shutil
import sys
import tempfile
from collections import Counter
from pathlib import Path

from tests.chaos import checks
from tests.chaos.run import run


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=secrets.randbelow(1_000_000))
    parser.add_argument("--jobs", type=int, default=10_000)
    parser.add_argument("--no-fence", action="store_true", help="remove it, to try the checker")
    options = parser.parse_args()
    folder = Path(tempfile.mkdtemp(prefix="chaos-"))
    print(f"seed {options.seed}: {options.jobs:,} jobs, with logs in {folder}", flush=True)
    seen = run(folder, options.jobs, options.seed, fence=not options.no_fence)
    describe(seen)
    found = checks.violations(seen)
    for name in (check.__name__ for check in checks.CHECKS):
        print(f"{'FAILED' if name in found else 'ok':6} {name.replace('_', ' ')}")
        for line in found.get(name, [])[:10]:
            print(f"       {line}")
    if found:
        (folder / "evidence.pickle").write_bytes(pickle.dumps(seen))
        sys.exit(f"{sum(map(len, found.values()))} violations; the evidence is in {folder}")
    shutil.rmtree(folder)


def describe(seen):
    attempts = [attempt for job in seen.jobs for attempt in job.attempts]
    unused = [a for a in attempts if a.call and a.call.is_good and a.outcome == "unknown"]
    counts = {
        "faults": Counter(fault.kind for fault in seen.faults),
        "jobs": Counter("erased" if job.erased else job.status for job in seen.jobs),
        "calls": Counter(call.habit for call in seen.calls),
        "attempts": Counter(attempt.code or attempt.outcome for attempt in attempts),
    }
    for name, counter in counts.items():
        parts = ", ".join(f"{count:,} {kind}" for kind, count in counter.most_common())
        print(f"{counter.total():,} {name}: {parts}")
    resumed = sum(bool(a.remote_ids) and len(a.tokens) > 1 for a in attempts)
    unsent = sum(a.outcome == "unknown" and not a.call for a in attempts)
    print(f"{resumed} polled attempts were resumed; {unsent} unknown ones had made no call")
    print(f"{len(unused)} good results were lost with a worker")
    print(f"{len(seen.objects):,} objects, {len(checks.stranded_objects(seen))} of them stranded")
    for name, (reached, limit) in checks.limits(seen).items():
        print(f"{name}: {reached} of {limit}")


if __name__ == "__main__":
    main()
