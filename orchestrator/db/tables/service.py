"""The tables behind the HTTP service."""

from sqlalchemy import (
    BigInteger,
    Column,
    ForeignKey,
    Integer,
    LargeBinary,
    Table,
    Text,
    Uuid,
)
from sqlalchemy.dialects.postgresql import JSONB

from orchestrator.db.tables.columns import Name, Time, key, metadata, partial_index, required

# Only a digest of each key. A key is random, so a slow hash would add nothing.
Table(
    "api_keys",
    metadata,
    key("id", Name),
    Column("digest", LargeBinary, nullable=False, unique=True),
    required("role", Text),
    Column("owner", Name),
    Column("provider", Name),
    Column("name", Text),
    required("created_at", Time),
    Column("revoked_at", Time),
)

# Those who have logged in to the dashboard, by the digest of their cookie.
Table(
    "logins",
    metadata,
    key("digest", LargeBinary),
    Column("key_id", Name, ForeignKey("api_keys.id"), nullable=False),
    required("expires_at", Time),
)

# Requests in OpenAI's protocol whose answers have not gone out. A client's retry takes one over.
Table(
    "unanswered",
    metadata,
    key("owner", Name),
    key("key", Name),  # Of its job.
    Column("digest", LargeBinary),  # Of the request, where its caller chose no key.
    required("retries", Integer),
    required("holder", Uuid),  # The latest request that waits for it.
    required("since", Time),
    Column("left_at", Time),  # When that request hung up, or was told to come back.
    partial_index("unanswered_by_digest", "digest", "since", where="digest IS NOT NULL"),
)

# Each route's last day, for charts, which would otherwise read every job in it.
Table(
    "minutes",
    metadata,
    key("route", Name),
    key("minute", Time),
    Column("queued", BigInteger),  # The most that was seen. NULL where nobody looked.
    Column("running", BigInteger),
    required("succeeded", BigInteger, "0"),
    required("failed", BigInteger, "0"),
    required("cancelled", BigInteger, "0"),
    # Successes by the time that they took, under the key ceil(4 * log2(milliseconds)).
    required("latencies", JSONB, "'{}'"),
)
