"""Makes and revokes the keys of the HTTP service."""

import hashlib
import re
import secrets

from orchestrator.client.backend import Backend
from orchestrator.db import access, fleet
from orchestrator.domain.access import ApiKey, Role
from orchestrator.domain.errors import InvalidRequest, NotFound, unknown_name
from orchestrator.domain.ids import UNSET, Unset, checked_owner
from orchestrator.routing.fleet import REMOTE

MAX_NAME_LENGTH = 200
KEY_ID = "[0-9a-f]{12}"
# A whole key holds its id, so that one found in the open can be revoked as it is.
_ID_OR_KEY = re.compile(rf"(?:orch_)?({KEY_ID})(?:_\w+)?")


def digest(secret: str) -> bytes:
    return hashlib.sha256(secret.encode(errors="replace")).digest()


def create(
    backend: Backend, owner: str | Unset, admin: bool, worker: str | None, name: str | None
) -> ApiKey:
    if (owner is not UNSET) + bool(admin) + (worker is not None) != 1:
        raise InvalidRequest(
            "a key is for one owner, an admin, or a provider's workers; choose one"
        )
    if worker is not None:
        _check_is_remote(backend, worker)
    if name is not None and not (len(name) <= MAX_NAME_LENGTH and name.isprintable()):
        raise InvalidRequest(f"a key's name is one line of at most {MAX_NAME_LENGTH} characters")
    role: Role = "admin" if admin else "worker" if worker else "owner"
    key_id = secrets.token_hex(6)
    secret = f"orch_{key_id}_{secrets.token_hex(24)}"
    whose = None if owner is UNSET else checked_owner(owner)
    key = backend.run(access.create(key_id, digest(secret), role, whose, worker, name))
    return key.model_copy(update={"secret": secret})


def revoke(backend: Backend, id_or_key: str, owner: str | None) -> ApiKey:
    given = _ID_OR_KEY.fullmatch(id_or_key.strip())
    if not given:  # Not quoted, since it may be most of a secret.
        raise NotFound("that is neither a key nor a key's id")
    if key := backend.run(access.revoke(given[1], owner)):
        return key
    raise NotFound(f"there is no key {given[1]}")


def _check_is_remote(backend: Backend, provider: str) -> None:
    known = backend.run(fleet.read())
    remote = [name for name in known.providers if known.kind_of(name) == REMOTE]
    if provider not in remote:
        raise InvalidRequest(unknown_name("remote provider", provider, remote))
