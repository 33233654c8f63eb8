"""The declared tables, which the migrations are tested against."""

from typing import Any

from sqlalchemy import (
    BigInteger,
    Boolean,
    CheckConstraint,
    Column,
    DateTime,
    ForeignKey,
    Index,
    Integer,
    Interval,
    LargeBinary,
    MetaData,
    Numeric,
    SmallInteger,
    Table,
    Text,
    Uuid,
    text,
)
from sqlalchemy.dialects.postgresql import ARRAY, JSONB

SCHEMA = "orchestrator"
metadata = MetaData(schema=SCHEMA)

# Compared byte by byte: quick, and safe from changes to the operating system's locales.
Name = Text(collation="C")
Time = DateTime(timezone=True)


def required(name: str, kind: Any, default: str | None = None) -> Column[Any]:
    return Column(name, kind, nullable=False, server_default=text(default) if default else None)


def key(name: str, kind: Any) -> Column[Any]:
    return Column(name, kind, primary_key=True)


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
    ]


Table(
    "installation",
    metadata,
    Column("id", Boolean, primary_key=True, server_default=text("true")),
    required("storage_url", Text),
    CheckConstraint("id", name="installation_one_row"),
)

Table(
    "providers",
    metadata,
    key("name", Name),
    required("config", JSONB),
    required("revision", Integer),
)

# Never changed or deleted. Jobs have no foreign key here, because every enqueue of a route
# would lock the same row.
Table(
    "snapshots",
    metadata,
    key("id", Integer),
    Column("digest", LargeBinary, nullable=False, unique=True),
    required("spec", JSONB),
)

Table(
    "routes",
    metadata,
    key("name", Name),
    Column("snapshot_id", Integer, ForeignKey("snapshots.id"), nullable=False),
)

Table("owner_limits", metadata, key("owner", Name), Column("max_running", Integer))

# History: written at enqueue and once more at the end. Until then the status is told by which
# of `queue` and `leases` has the job.
Table(
    "generations",
    metadata,
    key("id", Uuid),
    required("snapshot_id", Integer),
    required("route", Name),
    required("owner", Name),
    Column("key", Name),
    Column("fingerprint", LargeBinary),
    required("priority", Text),
    required("prompt", Text),
    required("params", JSONB),
    required("inputs", JSONB),
    Column("mask", JSONB),
    required("metadata", JSONB),
    required("created_at", Time),
    Column("final_status", Text),
    Column("finished_at", Time),
    Column("error", JSONB),
    Column("warnings", JSONB),
    Column("outputs", JSONB),
    CheckConstraint(
        "final_status IN ('succeeded', 'failed', 'cancelled')", name="generations_final_status"
    ),
    Index("generations_by_owner", "owner", "id"),
    Index(
        "generations_by_key", "owner", "key", unique=True, postgresql_where=text("key IS NOT NULL")
    ),
    Index(
        "generations_unsuccessful",
        "final_status",
        "id",
        postgresql_where=text("final_status IN ('failed', 'cancelled')"),
    ),
)

# One row an attempt, committed by the claim, before the call goes out.
Table(
    "calls",
    metadata,
    key("generation_id", Uuid),
    key("number", Integer),
    required("token", Uuid),
    required("worker", Text),
    required("provider", Name),
    required("model", Name),
    required("reason", Text),
    required("started_at", Time),
    required("outcome", Text, "'running'"),
    required("counted", Boolean, "true"),
    required("repeats", Integer, "1"),
    required("billed", Text, "'maybe'"),
    Column("cost", Numeric),
    Column("latency_ms", BigInteger),
    Column("error", JSONB),
    Column("usage", JSONB),
    Column("request_id", Text),
    Column("remote_jobs", JSONB),  # What it submitted to a polled provider, by part.
)

Table(
    "queue",
    metadata,
    *live_job(),
    required("expires_at", Time),  # The deadline, or queue_timeout before the first attempt.
    Column("parked_until", Time),  # Backing off, outside the index that claims read.
    Index(
        "queue_ready",
        *("lane", "priority", "owner", "ready_at", "id"),
        postgresql_where=text("parked_until IS NULL"),
    ),
    Index("queue_parked", "parked_until", postgresql_where=text("parked_until IS NOT NULL")),
    Index("queue_expiry", "expires_at"),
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
    required("started_at", Time),
    required("duration", Interval),
    required("expires_at", Time),  # Not indexed, so that a renewal touches no index.
    required("polled", Boolean, "false"),  # Its attempt has `remote_jobs`.
    required("crashes", Integer, "0"),  # Workers that died while they held it.
    Column("useless_key", Name),  # It could not poll the job, so others get the next chance.
    Index("leases_by_owner", "owner"),
    Index("leases_by_provider", "provider"),
    Index("leases_unheld", "started_at", postgresql_where=text("token IS NULL")),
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
)

# Calls started in each recent second, for providers with requests_per_minute.
Table(
    "call_counts", metadata, key("provider", Name), key("second", Time), required("calls", Integer)
)

Table(
    "circuits",
    metadata,
    key("provider", Name),
    key("model", Name),
    key("key_id", Name),
    required("changed_at", Time, "'-infinity'"),
    Column("probe_at", Time),  # Set while it is open.
    Column("cooldown", Interval),
    required("recent", ARRAY(Uuid), "'{}'"),
    Column("paused_at", Time),
    Column("paused_until", Time),
    Column("error", JSONB),
)

Table(
    "workers",
    metadata,
    key("name", Name),
    Column("routes", ARRAY(Text)),
    required("keys", JSONB),
    required("loading", JSONB),
    required("problems", JSONB),
    required("processes", JSONB),  # Of its local models, only for `status`.
    required("concurrency", Integer),
    required("running", Integer),
    required("stopped", Boolean),
    required("seen_at", Time),
)
