"""Commands that add jobs."""

import logging
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Option

import orchestrator
from orchestrator.cli import fields
from orchestrator.cli.operate import Local
from orchestrator.cli.output import AsJson, say
from orchestrator.domain.errors import InvalidRequest, LimitReached, Stalled
from orchestrator.domain.ids import checked_owner
from orchestrator.domain.words import counted

if TYPE_CHECKING:
    from orchestrator.cli.batch import Batch
    from orchestrator.client.client import Client
    from orchestrator.domain.generation import Generation

_FILES_OF_JOBS = (".csv", ".tsv", ".jsonl", ".txt", ".xlsx")

Route = Annotated[str | None, Option(help="Needed where there is more than one.")]
Owner = Annotated[str | None, Option(help="Whose job it is.", show_default="default")]
Key = Annotated[str | None, Option(help="A repeat with this key adds no second job.")]
Priority = Annotated[str | None, Option(help="high, normal or low.", show_default="normal")]
Input = Annotated[list[Path] | None, Option(help="An image to edit or to look at. Repeatable.")]
Mask = Annotated[Path | None, Option(help="White where the first input is to be edited.")]
Size = Annotated[str | None, Option(metavar="WxH", help="Such as 1024x1024.")]
Count = Annotated[int | None, Option("-n", "--n", help="How many outputs.")]
Seed = Annotated[int | None, Option(help="For members that take one.")]
Param = Annotated[
    list[str] | None,
    Option(metavar="NAME=VALUE", help="Such as system, max_tokens or temperature. Repeatable."),
]


def enqueue(
    context: typer.Context,
    prompt: Annotated[str | None, typer.Argument(help="Or use --file.")] = None,
    file: Annotated[
        Path | None, Option(help="CSV, JSON Lines or one prompt a line; - is standard input.")
    ] = None,
    route: Route = None,
    owner: Owner = None,
    key: Key = None,
    priority: Priority = None,
    input: Input = None,
    mask: Mask = None,
    size: Size = None,
    n: Count = None,
    seed: Seed = None,
    param: Param = None,
    start_at: Annotated[
        str | None, Option(metavar="TIME", help="A date and time, or a delay such as 10m.")
    ] = None,
    dry_run: Annotated[
        bool, Option("--dry-run", help="Only check the jobs, and say what they would cost.")
    ] = False,
    wait: Annotated[bool, Option("--wait", help="Wait until it has finished.")] = False,
    out: Annotated[Path | None, Option(help="Wait, then save the outputs here.")] = None,
    retry: Annotated[
        bool, Option("--retry", help="Run the file's failed and cancelled rows again.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Add a job, or a file of them, and print the ids."""
    from orchestrator.cli.saving import make_folder

    if (prompt is None) == (file is None):
        raise InvalidRequest("give either a prompt or --file")
    if prompt and prompt.lower().endswith(_FILES_OF_JOBS) and os.path.exists(prompt):  # noqa: PTH110
        raise InvalidRequest(f"{prompt} is a file; to enqueue the jobs in it, use --file {prompt}")
    if file and key:
        raise InvalidRequest("--key is for one job; give the file a `key` column")
    if retry and (dry_run or not file):
        raise InvalidRequest("--retry goes with --file, and not with --dry-run")
    request = _request(context.params)
    client = orchestrator.Client()
    if dry_run:
        _estimate(client, prompt or "", file, request, out, as_json)
        return
    if out:
        make_folder(out)
    if file:
        from orchestrator.cli import batch

        enqueued = batch.enqueue_file(client, file, request, out, retry=retry)
        _report_on(client, enqueued, wait or out is not None, out, as_json)
        return
    job = client.enqueue(prompt or "", **request)
    if not wait and not out:
        print(job.model_dump_json() if as_json else job.id)
        return

    from orchestrator.cli.waiting import explaining, report

    if not as_json:
        print(job.id, flush=True)
    with explaining(client, {job.id: None}):
        job = client.wait(job.id)
    report(client, job, out, as_json)


def generate(
    context: typer.Context,
    prompt: Annotated[str, typer.Argument(help="What to make.")],
    route: Route = None,
    owner: Owner = None,
    key: Key = None,
    priority: Priority = None,
    input: Input = None,
    mask: Mask = None,
    size: Size = None,
    n: Count = None,
    seed: Seed = None,
    param: Param = None,
    local: Local = None,
    out: Annotated[Path, Option(help="The folder to save into.")] = Path(),
    as_json: AsJson = False,
) -> None:
    """Run one job right here, with no separate worker, and save its outputs."""
    from orchestrator.cli.logs import log_to_stderr
    from orchestrator.cli.saving import make_folder
    from orchestrator.cli.waiting import report

    log_to_stderr(logging.WARNING, plain=True)
    client = orchestrator.Client()
    make_folder(out)
    job = client.enqueue(prompt, **_request(context.params))
    say(f"Job {job.id}")
    report(client, _run_here(client, job, local), out, as_json)


def _run_here(client: "Client", job: "Generation", local: list[str] | None) -> "Generation":
    worker = orchestrator.Worker(local=local)
    # On a thread, so that an interrupt cancels the job before the worker could hand it back.
    with ThreadPoolExecutor(1) as thread:
        try:
            return thread.submit(worker.process_one, job.id).result() or job
        except Stalled as cause:
            client.cancel(job.id)  # Left queued, it would be bought by whichever worker came along.
            raise Stalled(f"job {job.id} was cancelled: {cause}") from None
        except BaseException:
            try:
                say(f"Job {job.id} is {client.cancel(job.id).status}.")
            finally:
                worker.stop(now=True)
            raise


def _estimate(
    client: "Client", prompt: str, file: Path | None, flags: Any, out: Path | None, as_json: bool
) -> None:
    from orchestrator.cli import batch
    from orchestrator.domain import costs

    if file:
        estimate = batch.estimate_file(client, file, flags, out)
    else:
        estimate = client.estimate([flags | {"prompt": prompt}])
    if as_json:
        print(estimate.model_dump_json())
    else:
        more = f" ({estimate.repeats:,} more are repeats)" if estimate.repeats else ""
        print(f"{counted(estimate.jobs, 'job')}{more}. Cost: {costs.describe_estimate(estimate)}.")
    say("Dry run: nothing was enqueued. The cost is for one attempt each.")
    if estimate.refusal:
        raise LimitReached(f"it would be refused now: {estimate.refusal}")


def _report_on(
    client: "Client", enqueued: "Batch", wait: bool, out: Path | None, as_json: bool
) -> None:
    from orchestrator.cli import batch

    if not as_json:
        print("\n".join(job.id for job in enqueued.jobs.values()), flush=True)
    if wait:
        batch.wait_for_all(client, enqueued, out)
    if as_json:
        print("\n".join(job.model_dump_json() for job in enqueued.jobs.values()))
    if wait:
        batch.summarise(enqueued)


def _request(flags: dict[str, Any]) -> dict[str, Any]:
    """The flags are read exactly as a file's columns are."""
    # In a cell, empty means "not given". In a flag it means that a shell variable was unset.
    if flags["owner"] is not None:
        checked_owner(flags["owner"].strip())
    for name in ("key", "start_at"):
        if flags.get(name) is not None and not flags[name].strip():
            raise InvalidRequest(f"--{name.replace('_', '-')} is empty")
    cells = [
        (name, list(value) if isinstance(value, tuple) else value)
        for name, value in flags.items()
        if name in fields.COLUMNS and name != "prompt"
    ]
    return fields.to_request(cells, Path())
