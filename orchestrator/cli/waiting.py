"""Waits for jobs on a person's behalf: says what holds them up, and hands over their results."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from threading import Event, Thread

from orchestrator.cli.output import printable, say
from orchestrator.cli.saving import save_outputs
from orchestrator.client.client import Client
from orchestrator.domain.errors import OrchestratorError
from orchestrator.domain.generation import Generation
from orchestrator.domain.words import counted, in_line
from orchestrator.routing.waiting import gist

EXPLAIN_EVERY = 2.0


@contextmanager
def explaining(client: Client, pending: dict[str, None]) -> Iterator[None]:
    """While nothing leaves `pending`, say what its first job waits for, whenever that changes."""
    done = Event()

    def explain() -> None:
        said, count = "", len(pending)
        while not done.wait(EXPLAIN_EVERY):
            stuck, count = count == len(pending), len(pending)
            with suppress(OrchestratorError, StopIteration, RuntimeError):
                first = next(iter(pending))
                why = client.waiting_for(first) if stuck else None
                if why and gist(why) != said:
                    say(f"Waiting: {why}{in_line(client.place_in_line(first))}")
                    said = gist(why)

    Thread(target=explain, daemon=True).start()
    try:
        yield
    except KeyboardInterrupt:
        say(
            f"Stopped waiting, with {counted(len(pending), 'job')} still to run and to be paid for."
        )
        raise
    finally:
        done.set()


def report(client: Client, job: Generation, out: Path | None, as_json: bool) -> None:
    """Print a finished job's texts, and its images' paths or links. Raises unless it succeeded."""
    paths = save_outputs(client, job, out) if out else []
    if as_json:
        print(job.model_dump_json())
    else:
        for index, output in enumerate(job.outputs):
            if output.text is not None:
                print(printable(output.text) if sys.stdout.isatty() else output.text)
            else:
                print(paths[index] if paths else client.url(output))
    for warning in job.warnings:
        say(f"warning: {warning}")
    if job.status == "cancelled":
        raise OrchestratorError(f"job {job.id} was cancelled; `orchestrator retry` runs it again")
    if job.status != "succeeded":
        raise OrchestratorError(
            f"job {job.id} {job.status}" + (f": {job.error}" if job.error else "")
        )
