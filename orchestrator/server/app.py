"""Puts the service together."""

from importlib.metadata import version

from fastapi import FastAPI

from orchestrator.client.asynchronous import AsyncClient
from orchestrator.server import dashboard, errors, events, gateway, generations, monitoring, outputs
from orchestrator.server.compat import chat, images, models
from orchestrator.server.measuring import TELEMETRY


def create_app(client: AsyncClient | None = None) -> FastAPI:
    """An ASGI application, to serve or to mount. It works without a lifespan, as a mount must."""
    if not isinstance(client, AsyncClient | None):
        raise TypeError(f"the service needs an AsyncClient, not {type(client).__name__}")
    app = FastAPI(
        title="Generation orchestrator",
        version=version("generation-orchestrator"),
        # Both pages would load their scripts from a CDN.
        docs_url=None,
        redoc_url=None,
        generate_unique_id_function=lambda route: route.name,
        telemetry=TELEMETRY,
        lifespan=gateway.lifespan,
    )
    app.state.client = client or AsyncClient()
    errors.install(app)
    for part in (chat, images, generations, events, outputs, models):
        app.include_router(part.router, prefix="/v1", responses=errors.DOCUMENTED)
    app.include_router(gateway.router)
    monitoring.install(app)
    dashboard.install(app)
    return app
