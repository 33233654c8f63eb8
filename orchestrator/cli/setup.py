"""Commands that set the system up."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from orchestrator.cli.output import AsJson, print_json, print_table, printable, say
from orchestrator.cli.service import DEFAULT_PORT, Port, need_server_extra
from orchestrator.domain.errors import ConfigError

if TYPE_CHECKING:
    from orchestrator.client.backend import Backend


def demo(
    out: Annotated[Path, typer.Option(help="Where to leave the images.")] = Path(
        "orchestrator-demo"
    ),
    serve: Annotated[
        bool, typer.Option("--serve", help="Then keep running, and open the dashboard.")
    ] = False,
    port: Port = DEFAULT_PORT,
) -> None:
    """Show the whole flow on simulated providers. Needs no key."""
    if serve:
        need_server_extra()
        from orchestrator.cli.served_demo import serve_demo

        serve_demo(out, port)
    else:
        from orchestrator.cli.demo import run_demo

        run_demo(out)


def init(
    file: Annotated[Path, typer.Argument(help="Where to write it.")] = Path("routes.toml"),
) -> None:
    """Write a starter routes file for the API keys in the environment."""
    from orchestrator.cli import starter

    backend = _created_backend()
    if home := backend.settings.home:
        say(f"The embedded database is ready in {home}.")
    if file.exists():
        say(f"{file} exists already, and was left as it is.")
    else:
        vendors = starter.vendors_with_keys(os.environ)
        file.write_text(starter.routes_text(vendors, os.environ), encoding="utf-8")
        if vendors:
            say(f"Wrote {file} for {', '.join(vendor.variable for vendor in vendors)}.")
        else:
            say(f"Found no API key. Wrote {file} for OpenAI: set OPENAI_API_KEY, or edit it.")
    say(f"Next: {'' if home else 'orchestrator migrate && '}orchestrator apply {file}")


def apply(
    file: Annotated[Path, typer.Argument(help="The routes file.")],
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only show the changes.")] = False,
    as_json: AsJson = False,
) -> None:
    """Load a routes file, and show what it changes."""
    from orchestrator.client import admin

    config = admin.read_routes(file)
    changes = admin.apply(_created_backend(), config, dry_run=dry_run)
    if as_json:
        print_json({"applied": not dry_run, "changes": changes})
    elif changes:
        print(printable("\n".join(changes)))
    say(
        "No changes." if not changes else "Dry run: nothing was applied." if dry_run else "Applied."
    )


def migrate() -> None:
    """Create or upgrade the database schema."""
    from orchestrator.client import admin
    from orchestrator.client.backend import Backend
    from orchestrator.db import restore
    from orchestrator.settings import Settings

    backend = Backend(Settings.load())
    say("Migrated." if admin.migrate(backend) else "The schema is up to date.")
    if backend.run(restore.is_restored()):
        say(f"warning: {restore.UNDECIDED}")


def doctor(as_json: AsJson = False) -> None:
    """Check the settings, database, store, routes, providers and workers. It buys nothing."""
    from orchestrator.client.doctor import diagnose

    findings = list(diagnose())
    healthy = all(finding.result != "failed" for finding in findings)
    if as_json:
        print_json({"ok": healthy, "checks": findings})
    else:
        print_table((), [(finding.result, finding.check, finding.detail) for finding in findings])
    raise typer.Exit(0 if healthy else 1)


def stop() -> None:
    """Stop the embedded database. The next command starts it again."""
    from orchestrator.settings import cluster_in, home_folder

    cluster = cluster_in(home_folder())
    if not cluster.exists:
        raise ConfigError(f"{home_folder()} holds no embedded database")
    say("Stopped the embedded database." if cluster.stop() else "It was not running.")


def _created_backend() -> "Backend":
    """The embedded database is created and migrated. An external one is left to its admin."""
    from orchestrator.client import admin
    from orchestrator.client.backend import Backend
    from orchestrator.settings import Settings

    backend = Backend(Settings.load(create=True))
    if backend.settings.home:
        admin.migrate(backend)
    return backend
