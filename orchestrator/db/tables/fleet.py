"""The configuration, and the state of providers and workers."""

from sqlalchemy import (
    Boolean,
    CheckConstraint,
    Column,
    ForeignKey,
    Integer,
    Interval,
    LargeBinary,
    Numeric,
    Table,
    Text,
    Uuid,
    text,
)
from sqlalchemy.dialects.postgresql import ARRAY, JSONB

from orchestrator.db.tables.columns import Name, Time, key, metadata, partial_index, required

Table(
    "installation",
    metadata,
    Column("id", Boolean, primary_key=True, server_default=text("true")),
    required("storage_url", Text),
    required("stamp", Text),  # Tells a restored dump from the database that it was made of.
    Column("copied_at", Time),  # In a copy: jobs from before then have the original's objects.
    CheckConstraint("id", name="installation_one_row"),
)

Table(
    "providers",
    metadata,
    key("name", Name),
    required("config", JSONB),
    required("revision", Integer),
    required("disabled", Boolean, "false"),  # By an operator, which outlasts `apply`.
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
    Column("swept_to", Time),  # How far retention has got past jobs that it had to leave.
)

# 'Infinity' is no limit. NULL leaves the limit to the next row that applies.
Table(
    "owner_limits",
    metadata,
    key("owner", Name),
    key("from_file", Boolean),
    Column("max_running", Numeric),
    Column("max_queued", Numeric),
    Column("daily_budget", Numeric),
    partial_index("owner_limits_budgeted", "daily_budget", where="daily_budget < 'Infinity'"),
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
    required("peers", JSONB),  # The dial-out workers that are connected to it.
    required("concurrency", Integer),
    required("running", Integer),
    required("stopped", Boolean),
    required("seen_at", Time),
)
