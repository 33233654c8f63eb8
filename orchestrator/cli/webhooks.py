"""The command that looks at webhooks, and sends their deliveries again."""

from typing import Annotated, Any

import typer

from orchestrator.cli.output import AsJson, print_json, print_table, say, time_since


def webhooks(
    retry: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="Send its given-up and waiting deliveries again now."),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Show each webhook's backlog and last error."""
    from orchestrator.client import admin, reports
    from orchestrator.client.backend import Backend
    from orchestrator.settings import Settings

    backend = Backend(Settings.load())
    if retry is not None:
        count = admin.retry_webhook(backend, retry)
        if as_json:
            print_json({"retried": count})
        say(f"{count:,} {'delivery is' if count == 1 else 'deliveries are'} due now.")
    elif as_json:
        print_json(reports.webhooks(backend))
    elif states := reports.webhooks(backend):
        print_webhooks(states)
    else:
        say("There are no webhooks. Add a table such as [webhooks.app] to the routes file.")


def print_webhooks(states: list[dict[str, Any]]) -> None:
    headings = ("webhook", "state", "pending", "given up", "oldest", "last error")
    print_table(headings, map(_row, states))


def _row(hook: dict[str, Any]) -> list[object]:
    health = "down" if hook["down"] else "failing" if hook["failing"] else "up"
    oldest = hook["oldest_pending_at"] and time_since(hook["oldest_pending_at"])
    error = hook["last_error"] and f"{hook['last_error']} ({time_since(hook['last_error_at'])} ago)"
    state = health if hook["served"] else "no worker"
    return [hook["name"], state, hook["pending"], hook["given_up"], oldest, error]
