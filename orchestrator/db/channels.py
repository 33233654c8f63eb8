"""The NOTIFY channels. A notification only ends a wait early; polling finds the same facts."""

from orchestrator.db.query import Query, nothing

WORK = "orchestrator_work"  # A job may be ready.
FLEET = "orchestrator_fleet"  # A provider, route, breaker or worker changed.
CANCEL = "orchestrator_cancel"  # The id of a running job that was cancelled.
FINISHED = "orchestrator_finished"  # Ids, separated by spaces.


def listen(*channels: str) -> Query[None]:
    return Query("; ".join(f"LISTEN {channel}" for channel in channels), nothing)
