"""What is kept of jobs, their costs and their objects."""

from sqlalchemy import (
    BigInteger,
    Boolean,
    CheckConstraint,
    Column,
    Date,
    Index,
    Integer,
    LargeBinary,
    Numeric,
    Table,
    Text,
    Uuid,
)
from sqlalchemy.dialects.postgresql import JSONB

from orchestrator.db.tables.columns import Name, Time, key, metadata, partial_index, required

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
    Column("traceparent", Text),  # The caller's trace, which its attempts continue.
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
