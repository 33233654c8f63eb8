"""The declared tables, which the migrations are tested against."""

from orchestrator.db.tables import fleet, history, live, outbox, service
from orchestrator.db.tables.columns import SCHEMA, metadata

__all__ = ["SCHEMA", "fleet", "history", "live", "metadata", "outbox", "service"]
