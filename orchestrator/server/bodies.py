"""Reads a request's body, under a cap. FastAPI's own reading would come before the key's check."""

import binascii
import re
from collections.abc import AsyncGenerator, Collection
from typing import Annotated, Any, ClassVar, TypeVar

import pybase64
from fastapi import Request
from pydantic import BaseModel, ConfigDict, PlainValidator, ValidationError, WithJsonSchema
from pydantic_core import from_json
from starlette.datastructures import FormData
from starlette.formparsers import MultiPartException, MultiPartParser

from orchestrator.domain.errors import unknown_name
from orchestrator.domain.request import MAX_INPUTS
from orchestrator.server.errors import HttpError, first_problem, invalid

JSON, FORM = "application/json", "multipart/form-data"
MAX_BYTES = {JSON: 32_000_000, FORM: 100_000_000}
# Parsed, each takes far more time and memory than its few bytes suggest.
MAX_VALUES = 100_000
_STRING = re.compile(rb'"[^"\\]*+(?:\\.[^"\\]*+)*+"?', re.DOTALL)
_SCALAR = re.compile(r"-?(0|[1-9][0-9]{0,30})(\.[0-9]{1,30})?|true|false")
_MAX_FIELD_BYTES = 4_000_000  # The longest prompt.


def _image(value: object) -> bytes:
    """Always bytes. The client would take a text for a path on this machine."""
    if isinstance(value, bytes):
        return value
    if not isinstance(value, str) or value.startswith(("http:", "https:")):
        raise ValueError("expected a file, base64 or a data: URL; links are not fetched")
    encoded = value.partition(";base64,")[2] if value.startswith("data:") else value
    try:
        return pybase64.b64decode(encoded.replace("\n", "").replace("\r", ""), validate=True)
    except (binascii.Error, ValueError):
        raise ValueError("expected a file, base64 or a data: URL") from None


Image = Annotated[
    bytes,
    PlainValidator(_image),
    WithJsonSchema({"type": "string", "description": "Base64 or a data: URL; in a form, a file."}),
]


class Body(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)
    # In a form: the fields that may be repeated, and those that hold JSON.
    repeated: ClassVar[Collection[str]] = ()
    nested: ClassVar[Collection[str]] = ()


B = TypeVar("B", bound=Body)


def documented(shape: type[Body], *types: str) -> dict[str, Any]:
    """The part of an operation's OpenAPI that describes its body."""
    schema = shape.model_json_schema()
    content = {name: {"schema": _inlined(schema, schema.get("$defs", {}))} for name in types}
    return {"requestBody": {"required": True, "content": content}}


async def read(request: Request, shape: type[B], *, or_form: bool = False) -> B:
    """Whatever is not a form is read as JSON, since curl's `-d` does not say that it is."""
    is_form = or_form and request.headers.get("content-type", "").lower().startswith(FORM)
    try:
        if is_form:
            return shape.model_validate(await _form_fields(request, shape))
        data = b"".join([chunk async for chunk in capped(request, MAX_BYTES[JSON])])
        return shape.model_validate_json(_of_sane_size(data), strict=True)
    except ValidationError as error:
        problems = error.errors(include_input=False)
    for problem in problems:
        if problem["type"] == "extra_forbidden" and len(problem["loc"]) == 1:
            name = str(problem["loc"][0])[:200]
            message = unknown_name("field", name, shape.model_fields)
            raise HttpError(400, "invalid_request", message, param=name)
    raise first_problem(problems)


async def capped(request: Request, most: int) -> AsyncGenerator[bytes, None]:
    too_large = HttpError(413, "too_large", f"the body is larger than {most:,} bytes")
    if int(request.headers.get("content-length", 0)) > most:
        raise too_large
    size = 0
    async for chunk in request.stream():
        size += len(chunk)
        if size > most:
            raise too_large
        yield chunk


async def _form_fields(request: Request, shape: type[Body]) -> dict[str, Any]:
    form = await _parsed_form(request)
    fields: dict[str, Any] = {}
    try:
        for given, part in form.multi_items():
            name = given.removesuffix("[]")
            value = part if isinstance(part, str) else await part.read()
            if name in shape.repeated:
                fields.setdefault(name, []).append(value)
            elif name in fields:
                raise invalid(name, "is given twice")
            elif name in shape.nested or (name not in shape.model_fields and _is_scalar(value)):
                fields[name] = _from_json(name, value)
            else:
                fields[name] = value
    finally:
        await form.close()
    return fields


async def _parsed_form(request: Request) -> FormData:
    parser = MultiPartParser(
        request.headers,
        capped(request, MAX_BYTES[FORM]),
        max_files=2 * MAX_INPUTS,
        max_fields=100,
        max_part_size=_MAX_FIELD_BYTES,
    )
    try:
        return await parser.parse()
    except MultiPartException as error:
        raise invalid("the form", f"cannot be read: {error.message}") from None


def _from_json(name: str, text: str | bytes) -> Any:
    try:
        return from_json(_of_sane_size(text.encode() if isinstance(text, str) else text))
    except ValueError:
        raise invalid(name, "must be JSON") from None


def _is_scalar(value: str | bytes) -> bool:
    """A form has only text, but a provider that takes JSON needs a number as a number."""
    return isinstance(value, str) and bool(_SCALAR.fullmatch(value))


def _of_sane_size(document: bytes) -> bytes:
    if len(document) > MAX_VALUES:
        bare = _STRING.sub(b"", document, 2 * MAX_VALUES + 1)
        if sum(map(bare.count, b",[{")) > MAX_VALUES:
            raise HttpError(413, "too_large", f"the JSON has more than {MAX_VALUES:,} values")
    return document


def _inlined(schema: Any, definitions: dict[str, Any]) -> Any:
    """Its references would be looked up from the root of the whole document."""
    if isinstance(schema, list):
        return [_inlined(item, definitions) for item in schema]
    if not isinstance(schema, dict):
        return schema
    if "$ref" in schema:
        return _inlined(definitions[schema["$ref"].rpartition("/")[2]], definitions)
    return {key: _inlined(value, definitions) for key, value in schema.items() if key != "$defs"}
