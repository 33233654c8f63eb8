"""Who may use the HTTP service."""

from datetime import datetime
from typing import Literal

from pydantic import Field

from orchestrator.domain.generation import Record

Role = Literal["owner", "admin", "worker"]


class ApiKey(Record):
    """A bearer key. Only the call that creates it has its `secret`."""

    id: str
    role: Role
    owner: str | None
    provider: str | None
    name: str | None
    created_at: datetime
    revoked_at: datetime | None
    secret: str | None = Field(default=None, repr=False)
