"""A job's outputs, as bytes or as links that need no key."""

import hmac
import re
from datetime import UTC, datetime
from typing import Annotated, Any

from fastapi import APIRouter, Path, Query, Request, Response

from orchestrator.client.access import KEY_ID
from orchestrator.client.asynchronous import AsyncClient
from orchestrator.client.client import MAX_URL_SECONDS
from orchestrator.db import access
from orchestrator.domain import clock
from orchestrator.domain.errors import NotFound
from orchestrator.domain.generation import Generation, Output, Record
from orchestrator.server.callers import Caller, Keyed, ask, client_of
from orchestrator.server.errors import HttpError
from orchestrator.server.generations import JobId
from orchestrator.storage.store import ObjectMissing

USUAL_EXPIRY = 3600
_TOKEN = re.compile(
    rf"(?P<signed>(?P<key>{KEY_ID})\.(?P<job>[-0-9a-f]{{36}})\.(?P<index>\d{{1,4}})"
    r"\.(?P<form>original|thumbnail)\.(?P<until>\d{1,12}))\.(?P<signature>[0-9a-f]{64})"
)
_HEADERS = {"cache-control": "private, max-age=3600", "x-content-type-options": "nosniff"}
_BYTES: dict[str, Any] = {
    "response_class": Response,
    "responses": {200: {"content": {"image/*": {}, "text/plain": {}}}},
}

Index = Annotated[int, Path(ge=0, description="Its place in the job's `outputs`, from 0.")]

router = APIRouter(tags=["Outputs"])


class Link(Record):
    url: str
    expires_at: datetime


@router.get("/generations/{id}/outputs/{index}", **_BYTES)
async def get_output(caller: Keyed, job_id: JobId, index: Index) -> Response:
    job = await caller.client.get(job_id, owner=caller.scope)
    return await output_response(caller.client, job, index, thumbnail=False)


@router.get("/generations/{id}/outputs/{index}/thumbnail", **_BYTES)
async def get_thumbnail(caller: Keyed, job_id: JobId, index: Index) -> Response:
    job = await caller.client.get(job_id, owner=caller.scope)
    return await output_response(caller.client, job, index, thumbnail=True)


@router.get("/generations/{id}/outputs/{index}/link")
async def get_link(
    caller: Keyed,
    job_id: JobId,
    index: Index,
    thumbnail: bool = False,
    expires: Annotated[int, Query(ge=1, le=MAX_URL_SECONDS, description="Seconds.")] = USUAL_EXPIRY,
) -> Link:
    job = await caller.client.get(job_id, owner=caller.scope)
    return await link_to(caller, job, index, thumbnail=thumbnail, expires=expires)


@router.get("/links/{token}", include_in_schema=False)
async def follow_link(request: Request, token: str) -> Response:
    client, given = client_of(request), _TOKEN.fullmatch(token)
    expected = given and await _signature(client, given["key"], given["signed"])
    if not given or not expected or not hmac.compare_digest(expected, given["signature"]):
        raise HttpError(403, "forbidden", "the link is not valid, or its key was revoked")
    if int(given["until"]) < clock.timestamp():
        raise HttpError(403, "forbidden", "the link has expired")
    job, thumbnail = await client.get(given["job"]), given["form"] == "thumbnail"
    return await output_response(client, job, int(given["index"]), thumbnail=thumbnail)


async def link_to(
    caller: Caller,
    job: Generation,
    index: int,
    *,
    thumbnail: bool = False,
    expires: int = USUAL_EXPIRY,
) -> Link:
    until = int(clock.timestamp()) + expires
    url = await caller.client.url(_output(job, index), thumbnail=thumbnail, expires=expires)
    if url.startswith("file:"):  # A directory has no server but this one.
        form = "thumbnail" if thumbnail else "original"
        signed = f"{caller.key.id}.{job.id}.{index}.{form}.{until}"
        signature = await _signature(caller.client, caller.key.id, signed)
        path = caller.path_to(f"/v1/links/{signed}.{signature}")
        url = str(caller.request.url.replace(path=path, query=""))
    return Link(url=url, expires_at=datetime.fromtimestamp(until, UTC))


async def output_response(
    client: AsyncClient, job: Generation, index: int, *, thumbnail: bool
) -> Response:
    output = _output(job, index)
    try:
        data = await client.read(output, thumbnail=thumbnail)
    except ObjectMissing:
        raise NotFound(f"output {index} of job {job.id} is no longer in the store") from None
    mime_type = "image/webp" if thumbnail else output.mime_type or "text/plain"
    return Response(data, headers=_HEADERS, media_type=mime_type)


def _output(job: Generation, index: int) -> Output:
    if not 0 <= index < len(job.outputs):
        has = (
            f"only {len(job.outputs)}, counted from 0"
            if job.outputs
            else f"none: it is {job.status}"
        )
        raise NotFound(f"job {job.id} has no output {index}; it has {has}")
    return job.outputs[index]


async def _signature(client: AsyncClient, key_id: str, text: str) -> str | None:
    """Made with the digest of the key that asked, so every server can check it until revocation."""
    secret = await ask(client, access.digest_of(key_id))
    return hmac.digest(secret, text.encode(), "sha256").hex() if secret else None
