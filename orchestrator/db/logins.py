"""Who is logged in to the dashboard."""

from datetime import timedelta

from orchestrator.db.access import AS_KEY, only_key
from orchestrator.db.query import Query, nothing
from orchestrator.domain.access import ApiKey

_ADMIN = f"""SELECT {AS_KEY} FROM orchestrator.api_keys JOIN login ON key_id = id
             WHERE expires_at > now() AND revoked_at IS NULL AND role = 'admin'"""


def create(digest: bytes, key_id: str, lifetime: timedelta) -> Query[None]:
    sql = "INSERT INTO orchestrator.logins VALUES (%(digest)s, %(key)s, now() + %(lifetime)s)"
    return Query(sql, nothing, {"digest": digest, "key": key_id, "lifetime": lifetime})


def find(digest: bytes) -> Query[ApiKey | None]:
    """The admin's key behind a log-in, while both hold."""
    login = "SELECT * FROM orchestrator.logins WHERE digest = %(digest)s"
    return Query(f"WITH login AS ({login}) {_ADMIN}", only_key, {"digest": digest})


def end(digest: bytes) -> Query[ApiKey | None]:
    """As `find`, for the last time."""
    login = "DELETE FROM orchestrator.logins WHERE digest = %(digest)s RETURNING *"
    return Query(f"WITH login AS ({login}) {_ADMIN}", only_key, {"digest": digest})
