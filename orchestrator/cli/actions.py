"""Commands that act on jobs, by id or by filter, and on providers."""

from typing import Annotated, Any

import typer
from typer import Option

import orchestrator
from orchestrator.cli.output import AsJson, print_json, say
from orchestrator.cli.times import read_moment
from orchestrator.domain.errors import InvalidRequest, NotFound, OrchestratorError
from orchestrator.domain.words import counted

REFUSALS_SHOWN = 20

JobId = Annotated[str | None, typer.Argument(metavar="[ID]", help="Or select jobs with options.")]
# Lists, so that a repeat is refused. Otherwise the last would win, and the others be left undone.
Route = Annotated[list[str] | None, Option(help="Only this route's.")]
Owner = Annotated[list[str] | None, Option(help="Only this owner's.")]
ErrorCode = Annotated[list[str] | None, Option(help="Only those whose last error has this code.")]
DryRun = Annotated[bool, Option("--dry-run", help="Only count them.")]
Provider = Annotated[str, typer.Argument(help="Its name in the routes file.")]


def cancel(
    job_id: JobId = None,
    route: Route = None,
    owner: Owner = None,
    error_code: ErrorCode = None,
    since: Annotated[str | None, Option(help="Enqueued since this time, or within 2h.")] = None,
    dry_run: DryRun = False,
    as_json: AsJson = False,
) -> None:
    """Cancel a job, or every unfinished job that matches."""
    wanted = _filters(job_id, dry_run, since, route=route, owner=owner, error_code=error_code)
    client = orchestrator.Client()
    if job_id is None:
        count = client.cancel_many(**wanted, dry_run=dry_run)
        if as_json:
            print_json({"jobs": count, "dry_run": dry_run})
        say(f"{'Would cancel' if dry_run else 'Cancelled'} {counted(count, 'job')}.")
        return
    job = client.cancel(job_id, **wanted)
    if as_json:
        print(job.model_dump_json())
    if job.status != "cancelled":
        raise OrchestratorError(f"too late: job {job.id} has already {job.status}")
    say(f"Cancelled {job.id}.")


def retry(
    job_id: JobId = None,
    route: Route = None,
    owner: Owner = None,
    error_code: ErrorCode = None,
    since: Annotated[str | None, Option(help="Ended since this time, or within 2h.")] = None,
    status: Annotated[
        str | None, Option(help="failed or cancelled.", show_default="failed")
    ] = None,
    dry_run: DryRun = False,
    as_json: AsJson = False,
) -> None:
    """Make a new job from one that failed or was cancelled, or from each that matches."""
    statuses = None if status is None else [status.lower()]
    wanted = _filters(
        job_id, dry_run, since, route=route, owner=owner, error_code=error_code, status=statuses
    )
    client = orchestrator.Client()
    if job_id is not None:
        job = client.retry(job_id, **wanted)
        print(job.model_dump_json() if as_json else job.id)
        return
    result = client.retry_many(**wanted, dry_run=dry_run)
    if as_json:
        print_json(result.model_dump() | {"dry_run": dry_run})
    elif result.jobs and not dry_run:
        print("\n".join(map(str, result.jobs.values())))
    say(f"{'Would retry' if dry_run else 'Retried'} {counted(len(result.jobs), 'job')}.")
    for old_id, why in list(result.refused.items())[:REFUSALS_SHOWN]:
        say(f"job {old_id}: {why}")
    if result.refused:
        raise OrchestratorError(f"{counted(len(result.refused), 'job')} could not be retried")


def erase(
    job_id: Annotated[str | None, typer.Argument(metavar="[ID]", help="Or use --owner.")] = None,
    owner: Annotated[list[str] | None, Option(help="Without an id: all of their jobs.")] = None,
    account: Annotated[
        bool, Option("--account", help="Also the owner's keys, its limits and its name in usage.")
    ] = False,
    dry_run: DryRun = False,
    as_json: AsJson = False,
) -> None:
    """Cancel jobs, and delete their prompts, results and files for good."""
    wanted = _given_once(owner=owner) | ({} if job_id is None else {"job_id": job_id})
    erased = orchestrator.Client().erase(**wanted, account=account, dry_run=dry_run)
    if not erased.jobs and owner and owner[0] != owner[0].strip():
        raise NotFound(f"the owner {owner[0]!r} has no jobs; mind the spaces around its name")
    if as_json:
        print(erased.model_dump_json())
    if dry_run:
        say(f"Would erase {counted(erased.jobs, 'job')}.")
    else:
        say(f"Erased {counted(erased.jobs, 'job')} and {counted(erased.objects, 'object')}.")
        if account:
            say("Its keys and limits are gone, and its usage is now under the owner (erased).")


def disable(provider: Provider) -> None:
    """Start no more attempts at a provider. This outlasts `apply`."""
    orchestrator.Client().disable_provider(provider)
    say(f"Disabled {provider}. Its running attempts go on.")


def enable(provider: Provider) -> None:
    """Undo `disable`."""
    orchestrator.Client().enable_provider(provider)
    say(f"Enabled {provider}.")


def reset(provider: Provider) -> None:
    """Close a provider's breakers, and end its pauses."""
    orchestrator.Client().reset_provider(provider)
    say(f"Reset {provider}.")


def _given_once(**options: list[str] | None) -> dict[str, Any]:
    for name, values in options.items():
        if values and len(values) > 1:
            raise InvalidRequest(f"--{name.replace('_', '-')} can be given only once")
    return {name: values[0] for name, values in options.items() if values}


def _filters(
    job_id: str | None, dry_run: bool, since: str | None, **more: list[str] | None
) -> dict[str, Any]:
    given = _given_once(**more)
    if since is not None:
        given["since"] = read_moment("--since", since, past=True)
    if job_id is None and not given:
        raise InvalidRequest("give a job's id, or --route, --owner, --error-code or --since")
    if job_id is not None and (dry_run or given.keys() - {"owner"}):
        raise InvalidRequest("with a job's id, the only other option is --owner")
    return given
