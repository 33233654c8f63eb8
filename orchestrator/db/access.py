"""The keys of the HTTP service."""

from orchestrator.db.query import Query, all_of, first
from orchestrator.domain.access import ApiKey, Role

AS_KEY = "(to_jsonb(api_keys) - 'digest')::text"


def create(
    key_id: str,
    digest: bytes,
    role: Role,
    owner: str | None,
    provider: str | None,
    name: str | None,
) -> Query[ApiKey]:
    sql = f"""INSERT INTO orchestrator.api_keys
              VALUES (%(id)s, %(digest)s, %(role)s, %(owner)s, %(provider)s, %(name)s, now())
              RETURNING {AS_KEY}"""
    params = {"id": key_id, "digest": digest, "role": role, "name": name}
    return Query(
        sql, lambda rows: each_key(rows)[0], params | {"owner": owner, "provider": provider}
    )


def listed(owner: str | None) -> Query[list[ApiKey]]:
    where = all_of({"owner = %(owner)s": owner})
    sql = f"SELECT {AS_KEY} FROM orchestrator.api_keys WHERE {where} ORDER BY created_at"
    return Query(sql, each_key, {"owner": owner})


def revoke(key_id: str, owner: str | None) -> Query[ApiKey | None]:
    where = all_of({"id = %(id)s": True, "owner = %(owner)s": owner})
    sql = f"""UPDATE orchestrator.api_keys SET revoked_at = coalesce(revoked_at, now())
              WHERE {where} RETURNING {AS_KEY}"""
    return Query(sql, only_key, {"id": key_id, "owner": owner})


def find(digest: bytes) -> Query[ApiKey | None]:
    """None for a revoked one too."""
    sql = f"""SELECT {AS_KEY} FROM orchestrator.api_keys
              WHERE digest = %(digest)s AND revoked_at IS NULL"""
    return Query(sql, only_key, {"digest": digest})


def digest_of(key_id: str) -> Query[bytes | None]:
    sql = "SELECT digest FROM orchestrator.api_keys WHERE id = %(id)s AND revoked_at IS NULL"
    return Query(sql, first, {"id": key_id})


def each_key(rows: list[str]) -> list[ApiKey]:
    return list(map(ApiKey.model_validate_json, rows))


def only_key(rows: list[str]) -> ApiKey | None:
    return ApiKey.model_validate_json(rows[0]) if rows else None
