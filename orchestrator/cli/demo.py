"""The whole flow on two simulated providers, one of which breaks half way."""

import logging
import tempfile
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from orchestrator.cli import saving
from orchestrator.cli.contact_sheet import contact_sheet
from orchestrator.cli.timeline import timeline
from orchestrator.client import reports
from orchestrator.domain.costs import describe_total, total_of
from orchestrator.domain.errors import OrchestratorError
from orchestrator.domain.generation import Generation
from orchestrator.domain.words import counted
from orchestrator.testing import Databases, Reply, Sandbox

ROUTES = """
[providers.primary]
kind = "openai"
base_url = "{simulator}/primary/v1"

[providers.backup]
kind = "openai"
base_url = "{simulator}/backup/v1"

[routes.image]
kind = "image"
members = [
  { provider = "primary", model = "simulated", cost = 0.01 },
  { provider = "backup", model = "simulated", cost = 0.04, tier = 1 },
]
"""
PLACES = ("hills", "dunes", "a valley", "mountains", "a ridge", "highlands")
TIMES = ("dawn", "sunrise", "noon", "dusk", "sunset", "midnight")
PROMPTS = [f"{place} at {time}" for place in PLACES for time in TIMES]


def run_demo(out: Path) -> None:
    with running_system(out) as sandbox:
        tell_story(sandbox, out)


def tell_story(sandbox: Sandbox, out: Path) -> None:
    primary, backup = map(sandbox.simulator.provider, ("primary", "backup"))
    primary.always(Reply(delay=0.15))
    backup.always(Reply(delay=0.3))
    half = len(PROMPTS) // 2

    print(f"\n1. {half} jobs while all is well. Tier 0 is `primary`, and tier 1 is `backup`.")
    jobs = _run(sandbox, PROMPTS[:half])

    print(f"\n2. `primary` now answers HTTP 503. {len(PROMPTS) - half} more jobs.")
    primary.always(Reply.error(503, message="simulated outage", delay=0.05))
    calls_before = len(primary.calls)
    jobs += _run(sandbox, PROMPTS[half:])
    for member in reports.status(sandbox.client._backend)["members"]:
        detail = f": {member['detail']}" if member["detail"] else ""
        print(f"   {member['provider']} is {member['state']}{detail}")
    print(f"   The broken provider got {counted(len(primary.calls) - calls_before, 'call')}.")

    print("\n3. `orchestrator show` for a job that moved:\n")
    print(timeline(max(jobs, key=lambda job: len(job.attempts)), None))
    _save(sandbox, jobs, out)


@contextmanager
def running_system(out: Path) -> Iterator[Sandbox]:
    saving.make_folder(out)
    logging.getLogger("orchestrator").setLevel(logging.ERROR)  # The demo tells the story itself.
    print("Both providers in this demo are simulated: no key is used, nothing is bought, and the")
    print(
        "pictures come from a few lines of drawing code. PostgreSQL, the worker and HTTP are real."
    )
    with ExitStack() as stack:
        home = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="orchestrator-demo-")))
        url = stack.enter_context(Databases(home)).cluster.url("migrated")
        sandbox = stack.enter_context(Sandbox(url, str(home / "objects")))
        sandbox.apply(ROUTES)
        stack.enter_context(sandbox.working(concurrency=4))  # Few enough to watch.
        yield sandbox


def _run(sandbox: Sandbox, prompts: list[str]) -> list[Generation]:
    queued = sandbox.client.enqueue_many([{"prompt": p, "size": "512x512"} for p in prompts])
    jobs = []
    for job in sandbox.client.as_completed([job.id for job in queued], timeout=120):
        path = " -> ".join(f"{attempt.provider} {attempt.outcome}" for attempt in job.attempts)
        skipped = "  (primary skipped: breaker open)" if "breaker" in job.attempts[0].reason else ""
        print(f"   {job.prompt:22} {path}{skipped}", flush=True)
        jobs.append(job)
    return sorted(jobs, key=lambda job: job.id)


def _save(sandbox: Sandbox, jobs: list[Generation], out: Path) -> None:
    tally = Counter(job.status for job in jobs)
    if tally["succeeded"] != len(jobs):
        raise OrchestratorError(f"only {tally['succeeded']} of {len(jobs)} jobs succeeded")
    files = {job.id: saving.save_outputs(sandbox.client, job, out) for job in jobs}
    saving.write_manifest(out, dict(enumerate(jobs, 1)), files)
    sheet = out / "contact-sheet.png"
    contact_sheet(sandbox.client, jobs).save(sheet)
    cost = describe_total(total_of([attempt for job in jobs for attempt in job.attempts]))
    print(f"\nAll {len(jobs)} jobs succeeded, at a simulated cost of {cost}.")
    print(f"The images are in {out.resolve()}; open {sheet.name} there.")
