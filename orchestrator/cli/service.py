"""Commands for the HTTP service and its keys."""

import logging
from importlib.util import find_spec
from typing import TYPE_CHECKING, Annotated

import typer

import orchestrator
from orchestrator.cli.output import AsJson, print_table, say
from orchestrator.domain.errors import ConfigError
from orchestrator.domain.ids import ANY_OWNER, UNSET

if TYPE_CHECKING:
    from orchestrator.domain.access import ApiKey

DEFAULT_PORT = 8000
Port = Annotated[int, typer.Option(min=0, max=65535, help="0 takes any that is free.")]

keys = typer.Typer(help="Create, list and revoke the keys of the HTTP service.")


def need_server_extra() -> None:
    if not all(
        map(find_spec, ("fastapi", "jinja2", "python_multipart", "sse_starlette", "uvicorn"))
    ):
        raise ConfigError("the HTTP service needs the extra `server`: pip install '.[server]'")


def serve(
    host: Annotated[str, typer.Option(help="0.0.0.0 opens it to other machines.")] = "127.0.0.1",
    port: Port = DEFAULT_PORT,
) -> None:
    """Serve the HTTP API and the dashboard until SIGTERM."""
    need_server_extra()
    from orchestrator.cli.daemon import set_up_daemon
    from orchestrator.server import create_app
    from orchestrator.server.serving import Service

    set_up_daemon("serve", logging.INFO)
    Service(create_app(), host, port).run()


@keys.command("create")
def create_key(
    owner: Annotated[str | None, typer.Option(help="It sees only this owner's jobs.")] = None,
    admin: Annotated[bool, typer.Option("--admin", help="It sees and does everything.")] = False,
    worker: Annotated[
        str | None, typer.Option(metavar="PROVIDER", help="It serves this remote provider.")
    ] = None,
    name: Annotated[str | None, typer.Option(help="What it is for.")] = None,
    as_json: AsJson = False,
) -> None:
    """Create a key and print it. It cannot be shown again."""
    whose = UNSET if owner is None else owner
    key = orchestrator.Client().create_key(owner=whose, admin=admin, worker=worker, name=name)
    print(key.model_dump_json() if as_json else key.secret)


@keys.command("list")
def list_keys(
    owner: Annotated[str | None, typer.Option(help="Only this owner's keys.")] = None,
    as_json: AsJson = False,
) -> None:
    """List the keys, without their secrets."""
    found = orchestrator.Client().list_keys(owner=ANY_OWNER if owner is None else owner)
    if as_json:
        for key in found:
            print(key.model_dump_json(exclude={"secret"}))
    elif found:
        print_table(("id", "role", "for", "created", "revoked", "name"), map(_row, found))
    else:
        say("No keys.")


@keys.command("revoke")
def revoke_key(
    key: Annotated[str, typer.Argument(metavar="ID", help="Its id, or the key.")],
) -> None:
    """Revoke a key, at once and for good."""
    say(f"Revoked {orchestrator.Client().revoke_key(key).id}.")


def _row(key: "ApiKey") -> list[object]:
    times = (
        time and f"{time.astimezone():%Y-%m-%d %H:%M}" for time in (key.created_at, key.revoked_at)
    )
    return [key.id, key.role, key.owner or key.provider, *times, key.name]
