"""Job ids and owners, as callers give them."""

import reprlib
from enum import Enum
from typing import Final
from uuid import UUID

from orchestrator.domain.errors import InvalidRequest, NotFound
from orchestrator.domain.request import MAX_OWNER_LENGTH

JobId = str | UUID


class Unscoped(Enum):
    """The default of `owner=`. It is not None, so that an anonymous user never sees everything."""

    ANY_OWNER = "any owner"


ANY_OWNER = Unscoped.ANY_OWNER
Scope = str | Unscoped


class Unset(Enum):
    """The default of an argument for which None has a meaning of its own, or would be a mistake."""

    UNSET = "unset"


UNSET: Final = Unset.UNSET


def checked_id(job_id: JobId) -> str:
    try:
        return str(UUID(str(job_id).strip()))
    except ValueError:
        raise NotFound(f"{str(job_id)[:80]!r} is not a job id") from None


def checked_owner(owner: object) -> str:
    # Applications' user ids are often numbers or UUIDs.
    if isinstance(owner, bool) or not isinstance(owner, str | int | UUID) or owner == "":
        raise InvalidRequest(f"owner must be text that is not empty, not {reprlib.repr(owner)}")
    text = str(owner)
    if len(text) > MAX_OWNER_LENGTH:
        raise InvalidRequest(f"owner must have 1 to {MAX_OWNER_LENGTH} characters")
    if "\0" in text or text.encode(errors="replace").decode() != text:
        raise InvalidRequest("owner holds a character that cannot be stored")
    return text


def scope(owner: Scope) -> str | None:
    return None if owner is ANY_OWNER else checked_owner(owner)


def not_found(job_id: str) -> NotFound:
    return NotFound(f"there is no job {job_id}")
