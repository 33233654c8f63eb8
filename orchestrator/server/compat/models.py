"""The routes, as models."""

from typing import Literal

from fastapi import APIRouter

from orchestrator.db import fleet
from orchestrator.domain.errors import unknown_name
from orchestrator.domain.generation import MediaKind, Record
from orchestrator.server.callers import Caller, Keyed, ask
from orchestrator.server.errors import HttpError, invalid

router = APIRouter(tags=["OpenAI"])


class Model(Record):
    id: str
    kind: MediaKind
    object: Literal["model"] = "model"
    created: int = 0
    owned_by: str = "orchestrator"


class Models(Record):
    data: list[Model]
    object: Literal["list"] = "list"


@router.get("/models")
async def list_models(caller: Keyed) -> Models:
    routes = await ask(caller.client, fleet.open_routes())
    return Models(data=[Model(id=route.name, kind=route.kind) for route in routes])


@router.get("/models/{model}")
async def get_model(caller: Keyed, model: str) -> Model:
    route = _named(model, await ask(caller.client, fleet.open_routes()))
    return Model(id=route.name, kind=route.kind)


async def route_for(caller: Caller, model: str | None, kind: MediaKind) -> fleet.OpenRoute:
    """With no model, the only route of that kind."""
    routes = await ask(caller.client, fleet.open_routes())
    suitable = [route.name for route in routes if route.kind == kind]
    if model is None and len(suitable) != 1:
        raise invalid("model", f"is missing; choose from: {', '.join(suitable) or '(none)'}")
    route = _named(suitable[0] if model is None else model, routes)
    if route.kind != kind:
        raise invalid("model", f"{route.name!r} makes {route.kind}s, and this endpoint {kind}s")
    return route


def _named(model: str, routes: list[fleet.OpenRoute]) -> fleet.OpenRoute:
    for route in routes:
        if route.name == model:
            return route
    message = unknown_name("model", model[:200], (route.name for route in routes))
    raise HttpError(404, "model_not_found", message, param="model")
