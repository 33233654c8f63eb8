"""The command that follows a restore."""

from enum import StrEnum
from typing import TYPE_CHECKING, Annotated

import typer

from orchestrator.cli.output import say
from orchestrator.domain.words import counted

if TYPE_CHECKING:
    from orchestrator.db.restore import State

CHOICES = """Say which it is, before you start a worker on it:
  --as original  The database that was backed up is gone for good, and this takes its place.
  --as copy      That one lives on. This one cancels the unfinished jobs, drops the webhooks,
                 and never deletes the objects of the jobs that it has now."""


class Role(StrEnum):
    ORIGINAL = "original"
    COPY = "copy"


def restored(
    role: Annotated[
        Role | None, typer.Option("--as", help="Left out, it only says what the database holds.")
    ] = None,
) -> None:
    """Tell a restored database whether it replaces the original, or is a copy beside it."""
    from orchestrator.client import admin
    from orchestrator.client.backend import Backend
    from orchestrator.settings import Settings

    backend = Backend(Settings.load())
    if role is None:
        _describe(admin.restore_state(backend))
        return
    before = admin.declare_restored(backend, role.value)
    store = backend.settings.store_as_recorded
    moved = f", no longer in {before.storage_url}" if before.storage_url != store else ""
    say(f"This database is {_named(role)}. Its objects are in {store}{moved}.")
    jobs = counted(before.unfinished, "unfinished job")
    if role is Role.COPY and (before.role != "copy" or moved):
        say(f"Cancelled {jobs}, and removed the webhooks.")
    elif role is Role.ORIGINAL and before.unfinished:
        say(
            f"Workers will run its {jobs}, and pay again for any that finished after the backup. "
            "To drop them: orchestrator cancel --route NAME"
        )


def _describe(state: "State") -> None:
    if state.role:
        say(f"This database takes itself for {_named(state.role)}.")
    else:
        say("This database was restored from a dump.")
    jobs = counted(state.unfinished, "unfinished job")
    say(f"It has {jobs}, and {counted(state.deliveries, 'webhook message')} to send.")
    if state.role is None:
        say(CHOICES)


def _named(role: str) -> str:
    return "a copy" if role == Role.COPY else "the original"
