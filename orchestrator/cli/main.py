"""The `orchestrator` command."""

import io
import signal
import sys
from collections.abc import Callable
from typing import Annotated

import typer

from orchestrator.cli import (
    accounts,
    actions,
    connect,
    enqueue,
    jobs,
    operate,
    restored,
    service,
    setup,
    webhooks,
)
from orchestrator.cli.garbage import collect_garbage_seldom
from orchestrator.cli.output import say
from orchestrator.domain.errors import ConfigError, InvalidRequest, NotFound, OrchestratorError

app = typer.Typer(
    context_settings={"help_option_names": ["-h", "--help"]},
    add_completion=False,
    pretty_exceptions_enable=False,
)

_PANELS: dict[str, list[Callable[..., None]]] = {
    "Set up": [
        *(setup.demo, setup.init, setup.apply, setup.migrate),
        *(restored.restored, setup.doctor, setup.stop),
    ],
    "Run": [enqueue.generate, enqueue.enqueue, operate.worker, service.serve, connect.connect],
    "Look": [
        jobs.show,
        jobs.list_,
        jobs.download,
        operate.status,
        accounts.usage,
        webhooks.webhooks,
    ],
    "Act": [
        *(actions.cancel, actions.retry, actions.erase, accounts.limits),
        *(actions.disable, actions.enable, actions.reset),
    ],
}
for _panel, _commands in _PANELS.items():
    for _command in _commands:
        app.command(_command.__name__.rstrip("_"), rich_help_panel=_panel)(_command)
app.add_typer(service.keys, name="keys", rich_help_panel="Set up")


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(version("generation-orchestrator"))
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Durable image and text generation jobs on PostgreSQL."""


def _interrupt(number: int, frame: object) -> None:
    raise KeyboardInterrupt


def main() -> None:
    collect_garbage_seldom()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="surrogateescape")  # Whatever the locale.
    for number in (signal.SIGTERM, signal.SIGHUP):
        # So that a closed terminal, too, gets the clean-up that Ctrl-C does. nohup's choice stands.
        if signal.getsignal(number) == signal.SIG_DFL:
            signal.signal(number, _interrupt)
    try:
        sys.exit(app(sys.argv[1:] or ["--help"], prog_name="orchestrator", standalone_mode=False))
    except typer.TyperException as error:
        say(f"error: {error.format_message()} (see --help)")
        sys.exit(2)
    except OrchestratorError as error:
        say(f"error: {error}")
        sys.exit(2 if isinstance(error, ConfigError | InvalidRequest | NotFound) else 1)
    except OSError as error:
        say(f"error: {error.filename}: {error.strerror}" if error.filename else f"error: {error}")
        sys.exit(1)
