"""Who makes a request, and what they may see."""

import asyncio
from collections.abc import Coroutine
from dataclasses import dataclass
from typing import Annotated, Any

from fastapi import Depends, Request
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer
from starlette.requests import ClientDisconnect, HTTPConnection

from orchestrator.client.access import digest
from orchestrator.client.asynchronous import AsyncClient
from orchestrator.db import access
from orchestrator.db.query import Query, T
from orchestrator.domain.access import ApiKey
from orchestrator.domain.ids import ANY_OWNER, Scope
from orchestrator.server.errors import HttpError

_BEARER = HTTPBearer(auto_error=False, description="A key from `orchestrator keys create`.")


def client_of(connection: HTTPConnection) -> AsyncClient:
    client: AsyncClient = connection.app.state.client
    return client


async def ask(client: AsyncClient, query: Query[T]) -> T:
    return await client._with_backend(lambda backend: backend.run(query))


async def find_key(client: AsyncClient, secret: str) -> ApiKey | None:
    """Asked each time, so that a revocation holds at once on every server."""
    return await ask(client, access.find(digest(secret)))


@dataclass(frozen=True)
class Caller:
    request: Request
    client: AsyncClient
    key: ApiKey

    @property
    def is_admin(self) -> bool:
        return self.key.role == "admin"

    @property
    def scope(self) -> Scope:
        return ANY_OWNER if self.is_admin else self.key.owner or ""

    def path_to(self, path: str) -> str:
        """Under the prefix at which the service is mounted."""
        return f"{self.request.scope.get('root_path', '')}{path}"

    async def unless_gone(self, work: Coroutine[Any, Any, T]) -> T:
        """Raises `ClientDisconnect` if the caller hangs up first. The body must have been read."""
        working, gone = asyncio.create_task(work), asyncio.create_task(self._until_gone())
        try:
            await asyncio.wait([working, gone], return_when=asyncio.FIRST_COMPLETED)
            if gone.done():
                raise ClientDisconnect
            return working.result()
        finally:
            working.cancel()
            gone.cancel()

    async def _until_gone(self) -> None:
        while (await self.request.receive())["type"] != "http.disconnect":
            pass


async def _caller(
    request: Request, given: Annotated[HTTPAuthorizationCredentials | None, Depends(_BEARER)]
) -> Caller:
    client = client_of(request)
    key = given and await find_key(client, given.credentials)
    if not key:
        why = "the key is not known, or was revoked" if given else "send Authorization: Bearer KEY"
        raise HttpError(401, "invalid_api_key", why, headers={"www-authenticate": "Bearer"})
    if key.role not in ("owner", "admin"):
        raise HttpError(403, "forbidden", "this key is for a worker")
    return Caller(request, client, key)


Keyed = Annotated[Caller, Depends(_caller)]


async def _admin(caller: Keyed) -> Caller:
    if not caller.is_admin:
        raise HttpError(403, "forbidden", "this needs an admin's key")
    return caller


Admin = Annotated[Caller, Depends(_admin)]
