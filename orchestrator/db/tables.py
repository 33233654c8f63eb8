"""The declared tables, which the migrations are tested against."""

from typing import Any

from sqlalchemy import (
    BigInteger,
    Boolean,
    CheckConstraint,
    Column,
    Date,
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


def partial_index(name: str, *columns: str, where: str, **options: Any) -> Index:
    """`where` also keeps other statements off it: for an empty table, every index looks as good."""
    return Index(name, *columns, postgresql_where=text(where), **options)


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
    Column("start_at", Time),
    Column("final_status", Text),
    Column("finished_at", Time),
    Column("error", JSONB),
    Column("warnings", JSONB),
    Column("outputs", JSONB),
    CheckConstraint(
        "final_status IN ('succeeded', 'failed', 'cancelled')", name="generations_final_status"
    ),
    partial_index("generations_by_key", "owner", "key", where="key IS NOT NULL", unique=True),
    # Live jobs are found through their own tables, so an enqueue writes none of these.
    partial_index("generations_by_status", "final_status", "id", where="final_status IS NOT NULL"),
    partial_index(
        "generations_by_owner", "owner", "final_status", "id", where="finished_at IS NOT NULL"
    ),
    partial_index(
        "generations_by_end",
        *("route", "finished_at"),
        where="finished_at IS NOT NULL",
        postgresql_include=["final_status"],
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
    Column("cost", Numeric),  # Until it ends, what was reserved.
    required("cost_status", Text),
    required("outputs", Integer, "0"),
    Column("input_tokens", BigInteger),
    Column("output_tokens", BigInteger),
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

# Totals of the attempts that were or may have been billed, by the UTC day on which they began.
# The owner '' has each provider's total. Nothing here is erased.
Table(
    "ledger",
    metadata,
    key("owner", Name),
    key("day", Date),
    key("provider", Name),
    required("attempts", BigInteger),
    required("outputs", BigInteger),
    required("input_tokens", Numeric),
    required("output_tokens", Numeric),
    required("known", Numeric),
    required("estimated", Numeric),
    required("possibly_billed", Numeric),
    required("unpriced", BigInteger),
    partial_index("ledger_by_day", "day", where="owner <> ''"),
)

# Inputs that are in the store ahead of their job, until it is known whether that was committed.
Table(
    "uploads",
    metadata,
    key("generation_id", Uuid),
    required("owner", Name),
    required("begun_in", BigInteger),
    required("due_at", Time),
    Index("uploads_due", "due_at"),
)

# Folders of the store that are to be emptied.
Table(
    "litter",
    metadata,
    key("generation_id", Uuid),
    key("part", Name),  # `inputs`, `outputs`, or the token of one lease.
    required("owner", Name),
    required("may_grow", Boolean),
    required("since", Time),
    required("due_at", Time),
    Index("litter_due", "due_at"),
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
