"""`enqueue --file`: many jobs at once, a progress bar and a manifest."""

import sys
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import typer

from orchestrator.cli import fields, saving
from orchestrator.cli.job_file import JobFile, read_jobs
from orchestrator.cli.output import say
from orchestrator.cli.waiting import explaining
from orchestrator.client.client import Client
from orchestrator.client.submission import Submission
from orchestrator.db import fleet
from orchestrator.domain.accounts import Estimate
from orchestrator.domain.costs import describe_total, total_of
from orchestrator.domain.errors import InvalidRequest, LimitReached
from orchestrator.domain.generation import Generation
from orchestrator.domain.words import counted

PROBLEMS_SHOWN = 20

T = TypeVar("T")


def enqueue_file(client: Client, path: Path, defaults: dict[str, Any]) -> dict[int, Generation]:
    """Gives each line's job."""
    file = _read(client, path)
    jobs, repeats = _submit(client, path, file, defaults, lambda s: (s.send(), s.repeats))
    more = f"; {repeats:,} more had been already" if repeats else ""
    say(f"Enqueued {counted(len(jobs) - repeats, 'job')}{more}.")
    return dict(zip(file.requests, jobs, strict=True))


def estimate_file(client: Client, path: Path, defaults: dict[str, Any]) -> Estimate:
    return _submit(client, path, _read(client, path), defaults, Submission.estimate, dry_run=True)


def _read(client: Client, path: Path) -> JobFile:
    routes = client._backend.run(fleet.current_config())["routes"].values()
    try:
        return read_jobs(path, {name for route in routes for name in route["allow_params"]})
    except InvalidRequest as problem:
        raise InvalidRequest(f"{path}: {problem}") from None


def _submit(
    client: Client,
    path: Path,
    file: JobFile,
    defaults: dict[str, Any],
    send: Callable[[Submission], T],
    *,
    dry_run: bool = False,
) -> T:
    lines = list(file.requests)
    requests = (fields.with_defaults(request, defaults) for request in file.requests.values())
    try:
        # With a bad row already known, the rest are only checked, to name every fault at once.
        result = send(Submission(client._backend, requests, dry_run=dry_run or bool(file.problems)))
    except LimitReached as refusal:
        if file.problems:
            raise _refusal(path, file) from None
        index, why = min(refusal.problems.items())
        raise type(refusal)(f"{path}, line {lines[index]}: {why}\nNothing was enqueued.") from None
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
    return result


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
    cost = describe_total(total_of([attempt for job in distinct for attempt in job.attempts]))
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
