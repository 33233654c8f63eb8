"""What a provider sends back."""

import json
import threading
from base64 import b64encode
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import chain, repeat

import pytest

from tests.size_limits.capped import capped
from tests.size_limits.oversized import bomb, deflated_zeros
from tests.support.samples import picture

OK, GZIP = "200 OK", "200 OK\r\ncontent-encoding: gzip"
STREAM = "200 OK\r\ncontent-type: text/event-stream"
GZIP_HEADER = b"\x1f\x8b\x08" + bytes(7)
TOKEN = b'data: {"choices": [{"delta": {"content": "%s"}}]}\n\n' % (b"x" * 1000)


def endless(start, filling=b"x"):
    return lambda url: chain([start], repeat(filling * (64_000 // len(filling))))


def image(**item):
    return [json.dumps({"data": [item]}).encode()]


def inline(make):
    return lambda url: image(b64_json=b64encode(make()).decode())


def link_to(case):
    return lambda url: image(url=f"{url}/{case}")


# The route, the head of the answer, its body, and the words of the attempt's error.
ANSWERS = {
    "a_small_image": ("image", OK, inline(picture), None),
    "endless_text": ("text", OK, endless(b'{"choices": "'), "larger than 16 MB"),
    "inflating_text": ("text", GZIP, endless(GZIP_HEADER, deflated_zeros(1)), "larger than 16 MB"),
    "an_endless_error": ("text", "500 Oops", endless(b""), "HTTP 500: xxx"),
    "an_endless_stream": ("stream", STREAM, endless(b"", TOKEN), "larger than 64 MB"),
    "one_endless_line": ("stream", STREAM, endless(b"data: "), "larger than 64 MB"),
    "an_endless_image": ("image", OK, endless(b'{"data": [{"b64_json": "'), "larger than 82 MB"),
    "a_bomb": ("image", OK, inline(lambda: bomb("png")), "over 80 megapixels"),
    "an_endless_download": ("image", OK, link_to("endless_text"), "larger than 50 MB"),
    "an_inflating_download": ("image", OK, link_to("inflating_text"), "larger than 50 MB"),
}
ROUTES = """
[providers]
whole = {{ kind = "openai", base_url = "{url}/v1", stream = false }}
live = {{ kind = "openai", base_url = "{url}/v1" }}
[routes]
image = {{ kind = "image", max_failover = 0, members = [{{ provider = "whole", model = "i" }}] }}
text = {{ kind = "text", max_failover = 0, members = [{{ provider = "whole", model = "t" }}] }}
stream = {{ kind = "text", max_failover = 0, members = [{{ provider = "live", model = "t" }}] }}
"""


class Provider(BaseHTTPRequestHandler):
    """The prompt, or a link's path, names the answer."""

    def do_POST(self):
        asked = json.loads(self.rfile.read(int(self.headers["content-length"])))
        self._answer(asked.get("prompt") or asked["messages"][0]["content"])

    def do_GET(self):
        self._answer(self.path[1:])

    def _answer(self, case):
        _, head, body, _ = ANSWERS[case]
        with suppress(ConnectionError):
            self.wfile.write(f"HTTP/1.0 {head}\r\n\r\n".encode())
            self.wfile.writelines(body(self.server.url))


@pytest.fixture(scope="module")
def worker(sandbox, commands):
    with ThreadingHTTPServer(("127.0.0.1", 0), Provider) as server:
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        sandbox.apply(ROUTES.format(url=server.url))
        worker = commands.worker()
        # This starts its threads, whose stacks would count against the cap.
        job = sandbox.client.enqueue("a_small_image", route="image")
        assert sandbox.client.wait(job.id, 60).status == "succeeded"
        yield worker
        server.shutdown()


@pytest.mark.parametrize("case", list(ANSWERS)[1:])
def test_an_answer(worker, client, case):
    route, _, _, words = ANSWERS[case]
    with capped(worker.popen.pid, 200):
        job = client.wait(client.enqueue(case, route=route).id, 60)
    [attempt] = job.attempts
    assert job.status == "failed" and words in attempt.error.message
    assert len(attempt.error.message) < 1000
