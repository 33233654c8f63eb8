"""A provider that costs almost no CPU, so that it limits no side.

It speaks OpenAI's and fal's protocols. An image's prompt names its format. `GET /calls` gives the
calls since the last time, and `GET /set?NAME=VALUE` changes one of `SETTINGS`.
"""

import asyncio
import base64
import io
import json
import re
import resource
import sys
import time
from functools import cache

import uvloop
from PIL import Image, ImageChops, ImageFilter

from orchestrator.testing.pictures import draw_picture

# The seconds that a job takes; whether it is down; and how many answers are held to go out at once.
SETTINGS = {"delay": 0.0, "down": 0.0, "gather": 0.0}
PICTURES = {
    b"png": ("PNG", 1024),
    b"jpeg": ("JPEG", 1024),
    b"webp": ("WEBP", 1024),
    b"large": ("PNG", 2048),
}


def photo_like(format, edge):
    """Grain makes it about as large, and as slow to decode, as a model's output."""
    scene = Image.open(io.BytesIO(draw_picture("benchmark", edge, edge)))
    grain = Image.merge("RGB", [Image.effect_noise(scene.size, 9) for _ in range(3)])
    photo = ImageChops.add(scene, grain.filter(ImageFilter.GaussianBlur(0.7)), offset=-128)
    photo.save(buffer := io.BytesIO(), format, quality=95)
    return buffer.getvalue()


def response(value, content_type="application/json", status="200 OK"):
    body = (value if isinstance(value, str) else json.dumps(value)).encode()
    head = f"HTTP/1.1 {status}\r\nContent-Type: {content_type}\r\nContent-Length: {len(body)}"
    return f"{head}\r\n\r\n".encode() + body


def chunk(delta, finish_reason=None):
    choices = [{"index": 0, "delta": delta, "finish_reason": finish_reason}]
    head = {"id": "1", "object": "chat.completion.chunk", "created": 1, "model": "m"}
    return f"data: {json.dumps(head | {'choices': choices})}\n\n"


def queued():
    """The id says when the job is done."""
    name = f"{len(calls)}-{(time.time() + SETTINGS['delay']) * 1000:.0f}"
    link = f"http://127.0.0.1:{sys.argv[1]}/v1/some/llm/requests/{name}"
    links = {"status_url": f"{link}/status", "response_url": link, "cancel_url": f"{link}/cancel"}
    return response({"request_id": name, **links})


@cache
def image(name):
    encoded = base64.b64encode(photo_like(*PICTURES[name])).decode()
    return response({"created": 1, "data": [{"b64_json": encoded}]})


MESSAGE = {"role": "assistant", "content": "word " * 100}
TEXT = response(
    {
        "id": "1",
        "object": "chat.completion",
        "created": 1,
        "model": "m",
        "choices": [{"index": 0, "message": MESSAGE, "finish_reason": "stop"}],
        "usage": {"prompt_tokens": 10, "completion_tokens": 100, "total_tokens": 110},
    }
)
STREAM = response(
    chunk({"content": "word "}) * 100 + chunk({}, "stop") + "data: [DONE]\n\n", "text/event-stream"
)
RUNNING, COMPLETED = (response({"status": s, "logs": None}) for s in ("IN_PROGRESS", "COMPLETED"))
RESULT = response({"output": MESSAGE["content"]})
DOWN = response({"error": {"message": "down"}}, status="503 Service Unavailable")
# The time of each, and whether it was refused.
calls = []
gathered = []


class Provider(asyncio.Protocol):
    def connection_made(self, transport):
        self.transport, self.received = transport, b""

    def data_received(self, data):
        self.received += data
        head, complete, body = self.received.partition(b"\r\n\r\n")
        length = re.search(rb"content-length: (\d+)", head, re.IGNORECASE)
        if not complete or len(body) < int(length[1] if length else 0):
            return
        self.received = b""
        if head.startswith(b"GET"):
            self.write(look_up(head))
            return
        calls.append((time.time(), bool(SETTINGS["down"])))
        if SETTINGS["down"]:
            self.write(DOWN)
        elif b"/some/llm" in head:
            self.write(queued())
        else:
            self.write_in_time(answer(head, body))

    def write_in_time(self, data):
        if SETTINGS["delay"]:
            asyncio.get_running_loop().call_later(SETTINGS["delay"], self.write, data)
            return
        gathered.append((self, data))
        if len(gathered) >= SETTINGS["gather"]:
            while gathered:
                Provider.write(*gathered.pop())

    def write(self, data):
        if not self.transport.is_closing():
            self.transport.write(data)


def look_up(head):
    if done_at := re.search(rb"/requests/\d+-(\d+)(/status)?", head):
        is_done = int(done_at[1]) <= time.time() * 1000 + 1
        return (COMPLETED if is_done else RUNNING) if done_at[2] else RESULT
    if setting := re.search(rb"/set\?(\w+)=([\d.]+)", head):
        SETTINGS[setting[1].decode()] = float(setting[2])
        return response({})
    so_far, calls[:] = list(calls), []
    return response(so_far)


def answer(head, body):
    if b"/images/" in head:
        return image(next(name for name in PICTURES if name in body))
    return STREAM if re.search(rb'"stream": ?true', body) else TEXT


async def serve(port):
    for name in PICTURES:
        image(name)
    loop = asyncio.get_running_loop()
    await (await loop.create_server(Provider, "127.0.0.1", port, backlog=4096)).serve_forever()


if __name__ == "__main__":
    resource.setrlimit(
        resource.RLIMIT_NOFILE, (4096, resource.getrlimit(resource.RLIMIT_NOFILE)[1])
    )
    uvloop.run(serve(int(sys.argv[1])))
