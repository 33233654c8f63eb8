"""Commands that look at jobs."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import orchestrator
from orchestrator.cli.output import AsJson, one_line, print_json, print_table, say
from orchestrator.domain.errors import OrchestratorError
from orchestrator.domain.ids import ANY_OWNER, Scope
from orchestrator.domain.words import in_line

if TYPE_CHECKING:
    from orchestrator.domain.generation import Generation

JobId = Annotated[str, typer.Argument(metavar="ID", help="The job's id.")]


def show(job_id: JobId, as_json: AsJson = False) -> None:
    """Show a job's timeline: where it went, why, and what it cost."""
    from orchestrator.cli.timeline import timeline

    client = orchestrator.Client()
    job = client.get(job_id)
    waiting_for = client.waiting_for(job.id) if job.status == "queued" else None
    place = client.place_in_line(job.id) if waiting_for else None
    if as_json:
        waits = {"waiting_for": waiting_for, "place_in_line": place}
        print_json(job.model_dump(mode="json") | waits)
    else:
        print(timeline(job, waiting_for and waiting_for + in_line(place)))


def list_(
    status: Annotated[
        str | None, typer.Option(help="queued, running, succeeded, failed or cancelled.")
    ] = None,
    owner: Annotated[str | None, typer.Option(help="Only this owner's jobs.")] = None,
    limit: Annotated[int, typer.Option(help="How many, at most 10,000.")] = 20,
    before: Annotated[str | None, typer.Option(help="Only jobs older than this id.")] = None,
    as_json: AsJson = False,
) -> None:
    """List jobs, newest first."""
    scope: Scope = ANY_OWNER if owner is None else owner
    wanted: Any = status and status.lower()
    jobs = orchestrator.Client().list(status=wanted, owner=scope, limit=limit, before=before)
    if as_json:
        for job in jobs:
            print(job.model_dump_json())
    elif jobs:
        print_table(("id", "status", "route", "owner", "created", "prompt"), map(_row, jobs))
    else:
        say("No jobs.")


def download(
    job_id: JobId,
    out: Annotated[Path, typer.Option(help="The folder to save into.")] = Path(),
    thumbnails: Annotated[bool, typer.Option("--thumbnails", help="Save these too.")] = False,
    as_json: AsJson = False,
) -> None:
    """Save a job's outputs, and print their paths."""
    from orchestrator.cli.saving import make_folder, save_outputs

    client = orchestrator.Client()
    job = client.get(job_id)
    if job.status != "succeeded":
        raise OrchestratorError(f"job {job.id} has no outputs; its status is {job.status}")
    paths = list(map(str, save_outputs(client, job, make_folder(out), thumbnails=thumbnails)))
    if as_json:
        print_json({"id": job.id, "files": paths})
    else:
        print("\n".join(paths))


def _row(job: "Generation") -> list[object]:
    created = f"{job.created_at.astimezone():%Y-%m-%d %H:%M}"
    return [
        job.id,
        job.status,
        job.route,
        one_line(job.owner, 24),
        created,
        one_line(job.prompt, 50),
    ]
