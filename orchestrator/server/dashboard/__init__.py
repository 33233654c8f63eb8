"""The dashboard."""

from fastapi import FastAPI


def install(app: FastAPI) -> None:
    app.mount("/dashboard", FastAPI(openapi_url=None))
