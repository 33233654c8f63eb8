"""`enqueue --file`: many jobs at once, a progress bar and a manifest."""

import sys
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import typer

from orchestrator.cli import fields, saving
from orchestrator.cli.job_file import JobFile, read_jobs
from orchestrator.cli.output import say
from orchestrator.cli.rerun import Rerun
from orchestrator.cli.waiting import explaining
from orchestrator.client import bulk
from orchestrator.client.client import Client
from orchestrator.client.enqueue import Enqueue
from orchestrator.db import fleet
from orchestrator.domain.accounts import Estimate, Retried
from orchestrator.domain.costs import describe_total, total_of
from orchestrator.domain.errors import InvalidRequest, LimitReached
from orchestrator.domain.generation import Generation
from orchestrator.domain.words import counted

PROBLEMS_SHOWN = 20

T = TypeVar("T")


@dataclass
class Batch:
    """By line: the row's own key, and its job or that job's latest retry."""

    keys: dict[int, str]
    jobs: dict[int, Generation]
    rerun: Rerun | None
    replaced_ids: set[str] = field(default_factory=set)


def enqueue_file(
    client: Client, path: Path, defaults: dict[str, Any], out: Path | None, *, retry: bool
) -> Batch:
    file = _read(client, path, defaults)
    keys = {line: request["key"] for line, request in file.requests.items() if "key" in request}
    rerun = _keyed_for_rerun(file, path, out)
    if retry and not keys and not (rerun and rerun.is_resumed):
        raise InvalidRequest("--retry needs a `key` column, or the --out of an unfinished run")
    with rerun.beginning() if rerun else nullcontext():
        jobs, repeats = _send(client, path, file, lambda s: (s.send(), s.repeats))
    more = f"; {repeats:,} more had been already" if repeats else ""
    say(f"Enqueued {counted(len(jobs) - repeats, 'job')}{more}.")
    batch = Batch(keys, dict(zip(file.requests, jobs, strict=True)), rerun)
    _follow_retries(client, batch)
    if retry or rerun:
        _retry(client, batch)
    return batch


def estimate_file(
    client: Client, path: Path, defaults: dict[str, Any], out: Path | None
) -> Estimate:
    file = _read(client, path, defaults)
    _keyed_for_rerun(file, path, out)
    return _send(client, path, file, Enqueue.estimate, dry_run=True)


def _read(client: Client, path: Path, defaults: dict[str, Any]) -> JobFile:
    routes = client._backend.run(fleet.current_config())["routes"].values()
    try:
        file = read_jobs(path, {name for route in routes for name in route["allow_params"]})
    except InvalidRequest as problem:
        raise InvalidRequest(f"{path}: {problem}") from None
    for line, request in file.requests.items():
        file.requests[line] = fields.with_defaults(request, defaults)
    return file


def _keyed_for_rerun(file: JobFile, path: Path, out: Path | None) -> Rerun | None:
    if out is None or any("key" in request for request in file.requests.values()):
        return None
    rerun = Rerun(path, out)
    rerun.add_keys(file.requests.values())
    if rerun.is_resumed:
        say(f"Picking up an unfinished run. To buy every row anew, delete {rerun.path}.")
    return rerun


def _follow_retries(client: Client, batch: Batch) -> None:
    while newer := bulk.retries_of(client._backend, batch.jobs.values()):
        batch.replaced_ids.update(newer)
        batch.jobs = {line: newer.get(job.id, job) for line, job in batch.jobs.items()}


def _retry(client: Client, batch: Batch) -> None:
    ended = {job.id: job for job in batch.jobs.values() if job.status in bulk.RETRIABLE}
    if not ended:
        return
    result = Retried(jobs={}, refused={})
    bulk.retry_each(client._backend, list(ended.values()), result)
    say(f"Retried {counted(len(result.jobs), 'job')}.")
    for old_id, why in list(result.refused.items())[:PROBLEMS_SHOWN]:
        say(f"job {old_id} could not be retried: {why}")
    _follow_retries(client, batch)


def _send(
    client: Client,
    path: Path,
    file: JobFile,
    send: Callable[[Enqueue], T],
    *,
    dry_run: bool = False,
) -> T:
    lines = list(file.requests)
    requests = file.requests.values()
    try:
        # With a bad row already known, the rest are only checked, to name every fault at once.
        result = send(Enqueue(client._backend, requests, dry_run=dry_run or bool(file.problems)))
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


def wait_for_all(client: Client, batch: Batch, out: Path | None) -> None:
    """Replaces each job with its finished form. An interrupt still leaves a true manifest."""
    latest = {job.id: job for job in batch.jobs.values()}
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
    except KeyboardInterrupt:
        if batch.keys or batch.rerun:
            say("The same command picks them up, and buys nothing twice.")
        else:
            say("The file has no `key` column, so the same command would buy every row again.")
        raise
    finally:
        batch.jobs = {line: latest[job.id] for line, job in batch.jobs.items()}
        if out:
            saved = {id_: s.result() for id_, s in saves.items() if s.done() and not s.exception()}
            manifest = saving.write_manifest(out, batch.jobs, saved, batch.keys, batch.replaced_ids)
            say(f"The manifest is {manifest}.")
    for save in saves.values():
        save.result()
    if batch.rerun and all(job.status == "succeeded" for job in latest.values()):
        batch.rerun.end()


def summarise(batch: Batch) -> None:
    """Exits with 1 unless every job succeeded."""
    jobs = batch.jobs
    distinct = {job.id: job for job in jobs.values()}.values()
    tally = Counter(job.status for job in distinct)
    cost = describe_total(total_of([attempt for job in distinct for attempt in job.attempts]))
    statuses = ", ".join(f"{count:,} {status}" for status, count in tally.most_common())
    say(f"{statuses}. Cost: {cost}.")
    unsuccessful = [(line, job) for line, job in jobs.items() if job.status != "succeeded"]
    for line, job in unsuccessful[:PROBLEMS_SHOWN]:
        say(f"line {line}: job {job.id}: {job.error or job.status}")
    if unsuccessful[PROBLEMS_SHOWN:]:
        say(f"and {len(unsuccessful) - PROBLEMS_SHOWN:,} more")
    if unsuccessful and (batch.keys or batch.rerun):
        say(f"To run only those again, repeat the command{'' if batch.rerun else ' with --retry'}.")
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
