"""`enqueue --file`: many jobs at once, a progress bar and a manifest."""

import sys
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import typer

from orchestrator.cli import fields, saving
from orchestrator.cli.job_file import JobFile, read_jobs
from orchestrator.cli.output import counted, say
from orchestrator.cli.timeline import describe_cost
from orchestrator.cli.waiting import explaining
from orchestrator.client.client import Client
from orchestrator.client.submission import Submission
from orchestrator.db import fleet
from orchestrator.domain.errors import InvalidRequest
from orchestrator.domain.generation import Generation

PROBLEMS_SHOWN = 20


def enqueue_file(client: Client, path: Path, defaults: dict[str, Any]) -> dict[int, Generation]:
    """Gives each line's job."""
    routes = client._backend.run(fleet.current_config())["routes"].values()
    try:
        file = read_jobs(path, {name for route in routes for name in route["allow_params"]})
    except InvalidRequest as problem:
        raise InvalidRequest(f"{path}: {problem}") from None
    lines = list(file.requests)
    requests = (fields.with_defaults(request, defaults) for request in file.requests.values())
    try:
        # With a bad row already known, the rest are only checked, to name every fault at once.
        submission = Submission(client._backend, requests, dry_run=bool(file.problems))
        jobs = submission.finish(client._backend.run(submission.query()))
    except InvalidRequest as refusal:
        if not refusal.problems:
            raise
        file.problems |= {lines[index]: why for index, why in refusal.problems.items()}
    if file.problems:
        raise _refusal(path, file)
    if file.title_lines:
        say(f"Skipped the title: {counted(file.title_lines, 'line')} above the header.")
    if file.notes:
        say(f"Kept as metadata, and not sent to providers: {', '.join(file.notes)}.")
    repeats = f"; {submission.repeats:,} more had been already" if submission.repeats else ""
    say(f"Enqueued {counted(len(jobs) - submission.repeats, 'job')}{repeats}.")
    return dict(zip(lines, jobs, strict=True))


def wait_for_all(client: Client, jobs: dict[int, Generation], out: Path | None) -> None:
    """Replaces each job with its finished form. An interrupt still leaves a true manifest."""
    latest = {job.id: job for job in jobs.values()}
    pending = dict.fromkeys(latest)
    saves: dict[str, Future[list[Path]]] = {}
    try:
        with (
            ThreadPoolExecutor(8) as pool,
            _progress(len(pending)) as advance,
            explaining(client, pending),
        ):
            for job in client.as_completed(latest):
                latest[job.id] = job
                del pending[job.id]
                if out:
                    saves[job.id] = pool.submit(saving.save_outputs, client, job, out)
                advance()
    finally:
        jobs.update({line: latest[job.id] for line, job in jobs.items()})
        if out:
            saved = {id_: s.result() for id_, s in saves.items() if s.done() and not s.exception()}
            say(f"The manifest is {saving.write_manifest(out, jobs, saved)}.")
    for save in saves.values():
        save.result()


def summarise(jobs: dict[int, Generation]) -> None:
    """Exits with 1 unless every job succeeded."""
    distinct = {job.id: job for job in jobs.values()}.values()
    tally = Counter(job.status for job in distinct)
    cost = describe_cost([attempt for job in distinct for attempt in job.attempts])
    statuses = ", ".join(f"{count:,} {status}" for status, count in tally.most_common())
    say(f"{statuses}. Cost: {cost}.")
    unsuccessful = [(line, job) for line, job in jobs.items() if job.status != "succeeded"]
    for line, job in unsuccessful[:PROBLEMS_SHOWN]:
        say(f"line {line}: job {job.id}: {job.error or job.status}")
    if unsuccessful:
        raise typer.Exit(1)


def _refusal(path: Path, file: JobFile) -> InvalidRequest:
    problems = sorted(file.problems.items())
    if len(problems) == 1:
        return InvalidRequest(
            f"{path}, line {problems[0][0]}: {problems[0][1]}\nNothing was enqueued."
        )
    listed = [f"  line {line}: {why}" for line, why in problems[:PROBLEMS_SHOWN]]
    more = ["  and more"] if len(problems) > PROBLEMS_SHOWN else []
    return InvalidRequest("\n".join([f"{path} has bad rows; nothing was enqueued", *listed, *more]))


@contextmanager
def _progress(total: int) -> Iterator[Callable[[], None]]:
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn

    columns = (
        BarColumn(),
        MofNCompleteColumn(),
        "finished",
        TimeRemainingColumn(elapsed_when_finished=True),
    )
    with Progress(*columns, console=Console(file=sys.stderr), redirect_stdout=False) as progress:
        task = progress.add_task("", total=total)
        yield lambda: progress.advance(task)
