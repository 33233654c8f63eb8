"""What people glue together today: Procrastinate, LiteLLM, fal's client, Pillow and boto3."""

import asyncio
import base64
import io
import json
import logging
import os
import sys
import tempfile
from functools import cache
from pathlib import Path

import procrastinate
from common import (
    BUCKET,
    DATABASE,
    IMAGES,
    PROVIDER,
    mark_the_start,
    paced,
    print_seconds_of,
    prompts,
    run_command,
)

logging.getLogger("procrastinate.blueprints").setLevel(logging.ERROR)  # It dislikes __main__.
app = procrastinate.App(connector=procrastinate.PsycopgConnector(conninfo=DATABASE))
os.environ["LITELLM_LOCAL_MODEL_COST_MAP"] = "True"
KEY = "sk-benchmark-0123456789abcdef"
MODELS = [
    {
        "model_name": name,
        "litellm_params": {"model": model, "api_base": PROVIDER, "api_key": "none"},
    }
    for name, model in {"text": "openai/gpt-6-luna", "image": "openai/gpt-image-2"}.items()
]
# Waits of 5, 10, 15 s and so on, which outlast an outage of some minutes.
RETRY = procrastinate.RetryStrategy(max_attempts=10, linear_wait=5, wait=5)


@cache
def router():
    from litellm import Router

    return Router(MODELS)


@cache
def fal():
    import fal_client

    fal_client.client.QUEUE_URL_FORMAT = f"{PROVIDER}/"
    return fal_client.AsyncClient(key="none")


@cache
def s3():
    import boto3

    return boto3.client("s3")


def store(name, encoded):
    from PIL import Image

    data = base64.b64decode(encoded)
    small, thumbnail = Image.open(io.BytesIO(data)), io.BytesIO()
    small.thumbnail((256, 256))
    small.save(thumbnail, "WEBP")
    for key, body in ((f"{name}.png", data), (f"{name}.webp", thumbnail.getvalue())):
        s3().put_object(Bucket=BUCKET, Key=key, Body=body)


@app.task(name="text", retry=RETRY)
async def text(prompt):
    answer = await router().acompletion("text", [{"role": "user", "content": prompt}])
    return answer.choices[0].message.content


@app.task(name="streamed", retry=RETRY)
async def streamed(prompt):
    chunks = await router().acompletion("text", [{"role": "user", "content": prompt}], stream=True)
    return "".join([chunk.choices[0].delta.content or "" async for chunk in chunks])


@app.task(name="polled", retry=RETRY)
async def polled(prompt):
    handle = await fal().submit("some/llm", {"prompt": prompt})
    return (await handle.get())["output"]


@app.task(name="image", retry=RETRY, pass_context=True)
async def image(context, prompt):
    answer = await router().aimage_generation(prompt, "image")
    await asyncio.to_thread(store, context.job.id, answer.data[0].b64_json)


@app.task(name="nothing")
async def nothing(prompt):
    mark_the_start()


@app.periodic(cron="* * * * * */5")
@app.task(name="rescue", queueing_lock="rescue")
async def rescue(timestamp):
    """Procrastinate leaves this task to its users."""
    for job in await app.job_manager.get_stalled_jobs():
        await app.job_manager.retry_job(job)


def set_up():
    with app.open():
        app.schema_manager.apply_schema()


def work(concurrency=32):
    router(), fal(), s3()
    app.run_worker(concurrency=int(concurrency))


def serve(port):
    """LiteLLM's proxy, with a process for each core and no database."""
    with tempfile.NamedTemporaryFile("w", suffix=".yaml", delete=False) as config:
        json.dump({"model_list": MODELS, "general_settings": {"master_key": KEY}}, config)
    options = ["--host", "127.0.0.1", "--port", port, "--num_workers", str(os.cpu_count())]
    os.environ |= {"LITELLM_LOG": "ERROR", "LITELLM_MODE": "PRODUCTION"}
    program = Path(sys.executable).with_name("litellm")
    os.execv(program, [program, "--config", config.name, *options])


def key():
    print(KEY)


def enqueue_many(kind, count):
    task = app.tasks["image" if kind in IMAGES else kind]
    with app.open():
        print_seconds_of(lambda: task.batch_defer(*({"prompt": p} for p in prompts(kind, count))))


def enqueue_each(kind, count, pause):
    with app.open():
        for _ in paced(count, pause):
            app.tasks[kind].defer(prompt="a fox")


if __name__ == "__main__":
    run_command(globals())
