"""The NOTIFY channels. A notification only ends a wait early; polling finds the same facts."""

from orchestrator.db.query import Query, nothing

WORK = "orchestrator_work"  # A job may be ready.
FLEET = "orchestrator_fleet"  # A provider, route, breaker or worker changed.
CANCEL = "orchestrator_cancel"  # The id of a running job that was cancelled.
UNWANTED = "orchestrator_unwanted"  # A remote job is to be cancelled.
WATCH = "orchestrator_watch"  # The id of a job whose events someone wants from their start.
FINISHED = "orchestrator_finished"  # Ids, separated by spaces.
WEBHOOKS = "orchestrator_webhooks"  # A webhook changed, or is to be tried again.
DELIVERY = "orchestrator_delivery"  # The name of a webhook that has something new to send.

# LISTEN is repeated this often, which finds a connection that has died silently.
RELISTEN_EVERY = 10.0


def listen(*channels: str) -> Query[None]:
    return Query("; ".join(f"LISTEN {channel}" for channel in channels), nothing)
