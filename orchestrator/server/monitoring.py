"""Health checks."""

from fastapi import APIRouter, FastAPI

router = APIRouter(tags=["Monitoring"])


def install(app: FastAPI) -> None:
    app.include_router(router)


@router.get("/healthz")
async def is_alive() -> dict[str, str]:
    return {"status": "ok"}
