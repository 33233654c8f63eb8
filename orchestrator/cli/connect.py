"""The command that makes this machine a dial-out worker."""

import logging
import os
import socket
import tomllib
from typing import Annotated, Any

import typer

from orchestrator.domain.errors import ConfigError

KEY_VARIABLE = "ORCHESTRATOR_WORKER_KEY"


def connect(
    url: Annotated[str, typer.Argument(help="The service's address, such as wss://host.")],
    model: Annotated[
        str,
        typer.Option(
            metavar="SPEC",
            help="diffusers:ID, transformers:ID, torchscript:PATH, my_module:MyModel, "
            "cog:URL or comfyui:URL.",
        ),
    ],
    option: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME=VALUE",
            help="For the model's load, or a key of a Cog or ComfyUI member. Repeatable.",
        ),
    ] = None,
    max_batch: Annotated[
        int | None, typer.Option(help="Requests in a batch.", show_default="1")
    ] = None,
    device: Annotated[
        list[str] | None,
        typer.Option(help="Such as cpu or cuda:0. Repeatable.", show_default="all"),
    ] = None,
    processes: Annotated[int | None, typer.Option(show_default="one for each device")] = None,
    timeout: Annotated[
        float | None, typer.Option(help="Seconds that the model may be silent.", show_default="300")
    ] = None,
    slots: Annotated[
        int | None,
        typer.Option(min=1, max=1024, help="Jobs to hold.", show_default="twice what runs at once"),
    ] = None,
    name: Annotated[str | None, typer.Option(show_default="its host name and pid")] = None,
    allow_plain: Annotated[
        bool, typer.Option("--allow-plain", help="Allow ws:// to another machine.")
    ] = False,
) -> None:
    """Run a remote provider's jobs here. The key is in ORCHESTRATOR_WORKER_KEY."""
    import uvloop

    from orchestrator.cli.logs import log_to_stderr
    from orchestrator.peer.dialling import endpoint
    from orchestrator.peer.engine import Spec
    from orchestrator.peer.session import Session

    given = {"max_batch": max_batch, "devices": device, "processes": processes, "timeout": timeout}
    entry = {key: value for key, value in given.items() if value is not None}
    spec = Spec(model, _options(option or []), entry)
    name = name or f"{socket.gethostname()}-{os.getpid()}"
    if len(name) > 200 or not name.isprintable():
        raise ConfigError("the name must be one line of at most 200 characters")
    session = Session(endpoint(url, allow_plain=allow_plain), _key(), spec, name, slots)
    log_to_stderr(logging.INFO)
    uvloop.run(session.run())


def _key() -> str:
    key = os.environ.pop(KEY_VARIABLE, "").strip()  # The model's processes have no use for it.
    if not key or not key.isascii() or not key.isprintable():
        raise ConfigError(f"set {KEY_VARIABLE} to a key from `orchestrator keys create --worker`")
    return key


def _options(pairs: list[str]) -> dict[str, Any]:
    """A dot in a name makes a table, as in a routes file."""
    options: dict[str, Any] = {}
    for pair in pairs:
        name, equals, text = pair.partition("=")
        *tables, last = name.strip().split(".")
        table: Any = options
        for part in tables:
            table = table.setdefault(part, {}) if isinstance(table, dict) else None
        if not equals or not last or not isinstance(table, dict) or last in table:
            raise ConfigError(f"--option {name}: expected NAME=VALUE, once for each name")
        table[last] = _value(text)
    return options


def _value(text: str) -> Any:
    try:
        return tomllib.loads(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError:
        return text
