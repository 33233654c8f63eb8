"""Commands that look at jobs."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import orchestrator
from orchestrator.cli.output import AsJson, one_line, print_json, print_table, say
from orchestrator.domain.errors import InvalidRequest, NotFound, OrchestratorError
from orchestrator.domain.ids import ANY_OWNER, Scope, checked_owner
from orchestrator.domain.words import in_line

if TYPE_CHECKING:
    from orchestrator.client.client import Client
    from orchestrator.domain.generation import Generation

JobId = Annotated[str, typer.Argument(metavar="ID", help="The job's id.")]


def show(
    job_id: Annotated[str | None, typer.Argument(metavar="[ID]", help="Or use --key.")] = None,
    key: Annotated[str | None, typer.Option(help="The key that it was enqueued with.")] = None,
    owner: Annotated[str | None, typer.Option(help="Whose job it is.")] = None,
    as_json: AsJson = False,
) -> None:
    """Show a job's timeline: where it went, why, and what it cost."""
    from orchestrator.cli.timeline import timeline
    from orchestrator.client.bulk import retries_of

    if (job_id is None) == (key is None):
        raise InvalidRequest("give either a job's id, or its --key and --owner")
    client = orchestrator.Client()
    if job_id is None:
        job = _with_key(client, str(key), owner)
    else:
        job = client.get(job_id, owner=ANY_OWNER if owner is None else owner)
    retry = retries_of(client._backend, [job]).get(job.id)
    waiting_for = client.waiting_for(job.id) if job.status == "queued" else None
    place = client.place_in_line(job.id) if waiting_for else None
    if as_json:
        waits = {"waiting_for": waiting_for, "place_in_line": place}
        print_json(job.model_dump(mode="json") | waits | {"retried_as": retry and retry.id})
    else:
        print(timeline(job, waiting_for and waiting_for + in_line(place), retry))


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


def _with_key(client: "Client", key: str, given_owner: str | None) -> "Generation":
    from orchestrator.db import jobs
    from orchestrator.domain.request import DEFAULT_OWNER

    owner = DEFAULT_OWNER if given_owner is None else checked_owner(given_owner)
    storable = key.encode(errors="replace").decode()  # An argument may hold any bytes.
    for job in client._backend.run(jobs.by_keys([owner], [storable])):
        return job
    advice = "name its --owner" if given_owner is None else "it was never committed, or was erased"
    raise NotFound(f"the owner {owner!r} has no job with the key {key!r}; {advice}")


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
