"""A real HTTP server that takes webhooks."""

import json
import threading
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@dataclass
class Received:
    path: str
    headers: dict
    body: bytes

    @property
    def job(self):
        return json.loads(self.body)["data"]


class Receiver(ThreadingHTTPServer):
    """`answer` gives a status, and perhaps headers and a body. Where it gives None, it hangs."""

    request_queue_size = 256

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.answer = lambda received: (204,)
        self.received = []
        self.changed = threading.Condition()
        self.closing = threading.Event()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()
        return self

    def __exit__(self, *error):
        self.closing.set()
        self.shutdown()
        self.server_close()

    def handle_error(self, request, client_address):
        """A sender may hang up at any time."""

    def at(self, path):
        return [each for each in self.received if each.path == path]

    def wait_for(self, count, path="/app"):
        with self.changed:
            assert self.changed.wait_for(lambda: len(self.at(path)) >= count, 60)
        return self.at(path)


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_POST(self):
        body = self.rfile.read(int(self.headers["content-length"]))
        headers = {name.lower(): value for name, value in self.headers.items()}
        received = Received(self.path, headers, body)
        answer = self.server.answer(received)
        with self.server.changed:
            self.server.received.append(received)
            self.server.changed.notify_all()
        if answer is None:
            self.server.closing.wait()
            self.close_connection = True
        else:
            self._reply(*answer)

    def _reply(self, status, headers=(), body=b""):
        self.send_response(status)
        for name, value in {"content-length": len(body), **dict(headers)}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *arguments):
        pass
