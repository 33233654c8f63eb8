"""A FastAPI backend that sells pictures. An order and its job commit together, or not at all.

With ORCHESTRATOR_DATABASE_URL and ORCHESTRATOR_STORAGE_URL set, a route `image` and a worker:

    pip install '.[server]' 'sqlalchemy[asyncio]'
    uvicorn examples.fastapi_backend:app --port 8000
    curl localhost:8000/orders -H 'X-User: ann' --json '{"prompt": "a fox", "number": 1}'
    curl localhost:8000/orders/1 -H 'X-User: ann'
    curl localhost:8000/orders/1/image -H 'X-User: ann' -o fox.png

The header X-User is a stand-in for your own sign-in: anybody can claim to be anybody.
"""

import os
from contextlib import asynccontextmanager
from typing import Annotated

from fastapi import Body, Depends, FastAPI, Header, HTTPException, Response
from sqlalchemy import make_url
from sqlalchemy.exc import IntegrityError
from sqlalchemy.ext.asyncio import async_sessionmaker, create_async_engine
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column

from orchestrator import AsyncClient, Generation, InvalidRequest, LimitReached
from orchestrator.server import create_app

url = make_url(os.environ["ORCHESTRATOR_DATABASE_URL"]).set(drivername="postgresql+psycopg")
engine = create_async_engine(url)
sessions = async_sessionmaker(engine)
client = AsyncClient()
User = Annotated[str, Header(alias="x-user", min_length=1)]


class Base(DeclarativeBase):
    pass


class Order(Base):
    __tablename__ = "fastapi_orders"
    customer: Mapped[str] = mapped_column(primary_key=True)
    number: Mapped[int] = mapped_column(primary_key=True)
    job_id: Mapped[str]


@asynccontextmanager
async def lifespan(app: FastAPI):
    async with engine.begin() as connection:  # In place of your migrations.
        await connection.run_sync(Base.metadata.create_all)
    async with client:
        yield
    await engine.dispose()


app = FastAPI(lifespan=lifespan)
app.mount("/ai", create_app(client))  # The whole HTTP service, behind its own keys.


@app.post("/orders", status_code=201)
async def place_order(user: User, prompt: Annotated[str, Body()], number: Annotated[int, Body()]):
    try:
        async with sessions.begin() as session:
            job = await client.enqueue(prompt, route="image", owner=user, connection=session)
            session.add(Order(customer=user, number=number, job_id=job.id))
    except IntegrityError:  # The job is rolled back with the order.
        raise HTTPException(409, "you have an order with that number") from None
    except (InvalidRequest, LimitReached) as error:
        raise HTTPException(429 if isinstance(error, LimitReached) else 400, str(error)) from None
    return {"number": number, "status": job.status}


async def job_of_order(user: User, number: int) -> Generation:
    async with sessions() as session:
        order = await session.get(Order, (user, number))
    if order is None:
        raise HTTPException(404, "no such order")
    return await client.get(order.job_id, owner=user)


@app.get("/orders/{number}")
async def get_status(job: Annotated[Generation, Depends(job_of_order)]):
    return {"status": job.status, "error": job.error and job.error.code}


@app.get("/orders/{number}/image")
async def get_image(job: Annotated[Generation, Depends(job_of_order)]):
    if not job.outputs:
        raise HTTPException(404, f"the order has no image: it is {job.status}")
    return Response(await client.read(job.outputs[0]), media_type=job.outputs[0].mime_type)
