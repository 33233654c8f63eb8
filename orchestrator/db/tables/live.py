"""The tables that unfinished jobs pass through."""

from typing import Any

from sqlalchemy import (
    BigInteger,
    Boolean,
    Column,
    Index,
    Integer,
    Interval,
    Numeric,
    SmallInteger,
    Table,
    Text,
    Uuid,
)
from sqlalchemy.dialects.postgresql import ARRAY, JSONB

from orchestrator.db.tables.columns import Name, Time, key, metadata, partial_index, required


def live_job() -> list[Column[Any]]:
    """What a job carries between `queue` and `leases`."""
    return [
        key("id", Uuid),
        required("lane", Name),
        required("priority", SmallInteger),
        required("owner", Name),
        required("ready_at", Time),  # Its place in line, and its age for overflow.
        required("attempts", Integer),  # Its rows in `calls`.
        required("spent", Integer),  # Those that count against max_failover.
        required("deadline", Time),
        required("quotes", ARRAY(Numeric)),  # The most that each member may charge, or NULL.
    ]


Table(
    "queue",
    metadata,
    *live_job(),
    required("expires_at", Time),  # The deadline, or queue_timeout before the first attempt.
    Column("parked_until", Time),  # Backing off, outside the index that claims read.
    partial_index(
        "queue_ready", "lane", "priority", "owner", "ready_at", "id", where="parked_until IS NULL"
    ),
    partial_index("queue_parked", "parked_until", where="parked_until IS NOT NULL"),
    Index("queue_expiry", "lane", "expires_at"),
    partial_index("queue_by_owner", "owner", "id", where="owner IS NOT NULL"),
    partial_index("queue_tried", "lane", "ready_at", where="attempts > 0"),
)

# At least one row for each owner with jobs in a lane at a priority. A unique key would have
# enqueues wait for each other. A row with no lane asks for its owner's lines to be reopened.
Table(
    "lines",
    metadata,
    required("lane", Name),
    required("priority", SmallInteger),
    required("owner", Name),
    Column("offered_as", Name),  # Its lane, less the members that it cannot pay for. NULL if held.
    Column("why", Text),  # It was set aside for its `start`, its `running` jobs or its `budget`.
    Column("until", Time),
    partial_index("lines_open", "offered_as", "priority", "owner", where="offered_as IS NOT NULL"),
    partial_index("lines_aside", "owner", where="why IS NOT NULL"),
    partial_index("lines_due", "until", where="until IS NOT NULL"),
)

# Changes in the number of queued jobs. Their sum is the depth, and upkeep adds them up.
Table(
    "depths",
    metadata,
    required("snapshot_id", Integer),
    required("jobs", BigInteger),
    Index("depths_by_snapshot", "snapshot_id"),
)

# A row is one slot of its owner and its provider. Caps count rows, so no slot can leak.
Table(
    "leases",
    metadata,
    *live_job(),
    Column("token", Uuid),  # NULL while a polled job waits for a worker to resume it.
    required("member", Integer),
    required("provider", Name),
    required("model", Name),
    required("key_id", Name),
    required("probe", Boolean),
    Column("reserved", Numeric),  # Its member's quote, which budgets count while it runs.
    required("granted_in", BigInteger),  # See this_database().
    required("started_at", Time),
    required("duration", Interval),
    required("expires_at", Time),  # Not indexed, so that a renewal touches no index.
    required("polled", Boolean, "false"),  # Its attempt has `remote_jobs`.
    required("crashes", Integer, "0"),  # Workers that died while they held it.
    Column("useless_key", Name),  # It could not poll the job, so others get the next chance.
    required("is_last", Boolean, "false"),  # Nobody could use the result of another attempt.
    Column("peer", Name),  # The key and session of the dial-out worker that has the job.
    Column("peer_connection", BigInteger),  # Which of that session's, counted by the peer.
    Index("leases_by_owner", "owner"),
    Index("leases_by_provider", "provider"),
    partial_index("leases_unheld", "started_at", where="token IS NULL"),
)

# Remote jobs that nobody waits for any more, until a worker has cancelled them.
Table(
    "unwanted",
    metadata,
    key("provider", Name),
    key("remote_id", Name),
    required("remote_job", JSONB),
    required("key_id", Name),
    required("since", Time),
    required("due_at", Time),
    Index("unwanted_due", "due_at"),
)

# Calls of stopped jobs. Each keeps its provider's slot until its worker has hung up, or died.
Table(
    "hangups",
    metadata,
    key("generation_id", Uuid),
    required("provider", Name),
    required("expires_at", Time),
    Index("hangups_by_provider", "provider", "expires_at"),
)

# Who follows a job's events. Any role may LISTEN, so each client names a channel that only those
# who can read this table know. Clients write their rows again after a crash.
Table(
    "watchers",
    metadata,
    key("generation_id", Uuid),
    key("channel", Name),
    required("expires_at", Time),
    prefixes=["UNLOGGED"],
)

# Clients that wait for one job, and are sent it when it ends, which saves them asking.
Table(
    "waiters",
    metadata,
    key("generation_id", Uuid),
    key("channel", Name),
    required("since", Time),
    prefixes=["UNLOGGED"],
)

# The owner that was served last. The next claim, by any worker, starts after it.
Table(
    "turns",
    metadata,
    key("lane", Name),
    key("priority", SmallInteger),
    key("overflow", Boolean),
    required("owner", Name),
    required("round_began", Time),
)
