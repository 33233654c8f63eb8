"""OpenAI's image generations and edits."""

import asyncio
from typing import Any, ClassVar, Literal

import pybase64
from fastapi import APIRouter, Response
from pydantic import Field

from orchestrator.domain.generation import Generation, Record
from orchestrator.domain.request import MAX_INPUTS
from orchestrator.server import bodies
from orchestrator.server.callers import Caller, Keyed
from orchestrator.server.compat.exchange import Exchange
from orchestrator.server.compat.fields import Fields
from orchestrator.server.compat.models import route_for
from orchestrator.server.errors import invalid
from orchestrator.server.outputs import link_to

router = APIRouter(prefix="/images", tags=["OpenAI"])


class NewImages(Fields):
    defaults: ClassVar = {
        **dict.fromkeys(("quality", "background", "moderation"), "auto"),
        "output_compression": 100,
        "partial_images": 0,
        "input_fidelity": "low",
    }
    unsupported = ("partial_images", "previous_request_id", "encrypted_edit_state", "svg")

    prompt: str
    size: str | None = None
    response_format: Literal["b64_json", "url"] | None = Field(
        default=None, description="Left out, each image has both."
    )
    stream: bool | None = Field(default=None, description="Only false.")


class ImageUrl(bodies.Body):
    image_url: bodies.Image


class Edit(NewImages):
    repeated = ("image",)

    image: list[bodies.Image] = Field(default=[], max_length=MAX_INPUTS)
    images: list[ImageUrl] = Field(default=[], max_length=MAX_INPUTS)
    mask: bodies.Image | ImageUrl | None = Field(default=None, description="Transparent is edited.")


class Picture(Record):
    b64_json: str | None = None
    url: str | None = None


class Pictures(Record):
    created: int
    data: list[Picture]
    size: str
    output_format: str
    warnings: list[str]


@router.post(
    "/generations", response_model=Pictures, openapi_extra=bodies.documented(NewImages, bodies.JSON)
)
async def create_images(caller: Keyed) -> Response:
    return await _make(caller, await bodies.read(caller.request, NewImages), {})


@router.post(
    "/edits",
    response_model=Pictures,
    openapi_extra=bodies.documented(Edit, bodies.FORM, bodies.JSON),
)
async def edit_images(caller: Keyed) -> Response:
    body = await bodies.read(caller.request, Edit, or_form=True)
    inputs = [*body.image, *(each.image_url for each in body.images)]
    if not inputs:
        raise invalid("image", "is missing")
    mask = body.mask.image_url if isinstance(body.mask, ImageUrl) else body.mask
    white = None if mask is None else await asyncio.to_thread(_white_mask, mask)
    return await _make(caller, body, {"inputs": inputs, "mask": white})


async def _make(caller: Caller, body: NewImages, images: dict[str, Any]) -> Response:
    if body.stream:
        raise invalid("stream", "is not supported for images")
    route = await route_for(caller, body.model, "image")
    params = body.params(route) | {"size": None if body.size == "auto" else body.size}
    request = {
        "prompt": body.prompt,
        "route": route.name,
        "params": params,
        "metadata": body.notes(),
    }
    exchange = await Exchange.begin(caller, request | images)
    return exchange.response(
        await exchange.while_awaited(_pictures(exchange, body.response_format))
    )


async def _pictures(exchange: Exchange, wanted: str | None) -> Pictures:
    job = await exchange.result()
    each = (_picture(exchange.caller, job, index, wanted) for index in range(len(job.outputs)))
    first = job.outputs[0]
    return Pictures(
        created=int(job.created_at.timestamp()),
        data=await asyncio.gather(*each),
        size=f"{first.width}x{first.height}",
        output_format=str(first.mime_type).removeprefix("image/"),
        warnings=job.warnings,
    )


async def _picture(caller: Caller, job: Generation, index: int, wanted: str | None) -> Picture:
    data = None if wanted == "url" else await caller.client.read(job.outputs[index])
    link = None if wanted == "b64_json" else await link_to(caller, job, index)
    return Picture(
        b64_json=pybase64.b64encode_as_string(data) if data else None, url=link and link.url
    )


def _white_mask(data: bytes) -> bytes:
    from orchestrator.storage import images  # Loads libvips.

    try:
        return images.white_where_transparent(data)
    except images.BadImage as problem:
        raise invalid("mask", str(problem)) from None
