import json
import socket
from base64 import b64encode
from contextlib import closing, suppress
from http.client import HTTPResponse
from itertools import chain, repeat
from select import select
from urllib.parse import urlsplit

import pytest

from tests.size_limits.capped import capped
from tests.size_limits.oversized import MB, bomb

JOBS, CHAT, EDITS = "/v1/generations", "/v1/chat/completions", "/v1/images/edits"
FORM = "content-type: multipart/form-data; boundary=b\r\n"
PART = b'--b\r\ncontent-disposition: form-data; name="%s"%s\r\n\r\n'
FILE = b'; filename="f"'


def endless(start, filling=b"x"):
    return lambda: chain([start], repeat(filling * (64_000 // len(filling))))


def body(**fields):
    """Each field is made only when its test runs."""
    usual = {"prompt": "a fox"} | ({} if "model" in fields else {"route": "image"})
    made = lambda: {name: each() if callable(each) else each for name, each in fields.items()}  # noqa: E731
    return lambda: [json.dumps(usual | made()).encode()]


def png():
    return b64encode(bomb("png")).decode()


# The path, a header, the chunks of the body, and the words of the refusal.
REQUESTS = {
    "endless JSON": (JOBS, "", endless(b'{"prompt": "'), "larger than 32,000,000 bytes"),
    "an endless chat": (CHAT, "", endless(b'{"messages": [', b"{},"), "larger than 32,000,000"),
    "an endless file": (JOBS, FORM, endless(PART % (b"inputs", FILE)), "than 100,000,000 bytes"),
    "an endless field": (JOBS, FORM, endless(PART % (b"prompt", b"")), "exceeded maximum size"),
    "endless files": (EDITS, FORM, endless(b"", PART % (b"image", FILE) + b"\r\n"), "Too many"),
    "an endless part's header": (JOBS, FORM, endless(b"--b\r\nname: "), "the form cannot be read"),
    "many values": (JOBS, "", lambda: [b'{"params": [' + b"[]," * 10 * MB], "100,000 values"),
    "deep values": (JOBS, "", lambda: [b'{"params":' * 90_000], "recursion limit"),
    "a prompt": (JOBS, "", body(prompt=lambda: "x" * 30 * MB), "longer than 1,000,000"),
    "a key": (JOBS, "", body(key=lambda: "x" * 30 * MB), "key must have 1 to 256"),
    "an owner": (JOBS, "", body(owner=lambda: "x" * 30 * MB), "owner must have 1 to 256"),
    "parameters": (JOBS, "", body(system=lambda: "x" * 30 * MB), "larger than 1000000 bytes"),
    "metadata": (JOBS, "", body(metadata=lambda: {"a": "x" * 30 * MB}), "larger than 65536"),
    "many inputs": (JOBS, "", body(inputs=lambda: [""] * 90_000), "at most 16"),
    "a bomb": (JOBS, "", body(inputs=lambda: [png()]), "over 80 megapixels"),
    "a mask's bomb": (EDITS, "", body(model="image", image=[""], mask=png), "over 80 megapixels"),
    "a huge image": (
        JOBS,
        FORM,
        lambda: [
            PART % (b"prompt", b""),
            b"a\r\n",
            PART % (b"inputs", FILE),
            bytes(99 * MB),
            b"\r\n--b--",
        ],
        "larger than 50 MB",
    ),
}
HEADS = {
    "an endless path": endless(b"GET /"),
    "an endless header": endless(b"GET / HTTP/1.1\r\nname: "),
    "endless headers": endless(b"GET / HTTP/1.1\r\n", b"name: value\r\n"),
}


@pytest.fixture(scope="module")
def service(commands):
    process, url = commands.serve()
    return process.popen.pid, urlsplit(url).port


def answer_to(service, pieces):
    """Unlike a usual client, it stops sending once the answer has begun."""
    pid, port = service
    with capped(pid, 250), socket.create_connection(("127.0.0.1", port), 60) as connection:
        with suppress(ConnectionError):
            for piece in pieces:
                if select([connection], [], [], 0)[0]:
                    break
                connection.sendall(piece)
        with closing(HTTPResponse(connection)) as response:
            response.begin()
            return response.status, response.read().decode()


@pytest.mark.parametrize("case", REQUESTS)
def test_a_body(service, client, case):
    path, header, chunks, words = REQUESTS[case]
    head = (
        f"POST {path} HTTP/1.1\r\nhost: test\r\ntransfer-encoding: chunked\r\n{header}"
        f"authorization: Bearer {client.create_key(admin=True).secret}\r\n\r\n"
    )
    framed = (b"%x\r\n%s\r\n" % (len(chunk), chunk) for chunk in chunks() if chunk)
    status, text = answer_to(service, chain([head.encode()], framed, [b"0\r\n\r\n"]))
    assert status in (400, 413) and words in text and len(text) < 1000, text[:1000]


@pytest.mark.parametrize("case", HEADS)
def test_a_head(service, case):
    status, text = answer_to(service, HEADS[case]())
    assert status == 400 and "headers are larger than" in text
