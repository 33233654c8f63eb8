"""Webhooks, and what is still to be sent to them."""

from sqlalchemy import Column, Integer, Table, Text, Uuid
from sqlalchemy.dialects.postgresql import JSONB

from orchestrator.db.tables.columns import Name, Time, key, metadata, partial_index, required

Table(
    "webhooks",
    metadata,
    key("name", Name),
    required("config", JSONB),
    required("failures", Integer, "0"),  # Since the last success.
    required("probes", Integer, "0"),  # Since it went down.
    Column("probe_at", Time),  # Set while it is down.
    Column("error", Text),  # The last one. Never the receiver's own words.
    Column("failed_at", Time),
    required("seen_at", Time, "'-infinity'"),  # When a worker that has the secret last looked.
)

# Ids and no content. There is no foreign key, since ending a job would then lock its webhook's row.
Table(
    "deliveries",
    metadata,
    key("generation_id", Uuid),
    key("webhook", Name),
    required("since", Time),
    Column("due_at", Time),  # NULL once it is given up.
    required("tries", Integer, "0"),
    Column("token", Uuid),  # Of its lease.
    Column("held_until", Time),  # By a lease or a Retry-After, which even a probe respects.
    Column("given_up_at", Time),
    partial_index("deliveries_due", "webhook", "due_at", where="due_at IS NOT NULL"),
    partial_index("deliveries_by_age", "webhook", "since", where="given_up_at IS NULL"),
    partial_index("deliveries_given_up", "given_up_at", where="given_up_at IS NOT NULL"),
)
