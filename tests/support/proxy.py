"""A TCP proxy on loopback that a test can cut, to give one process an outage."""

import socket
import threading
from contextlib import suppress


class Proxy:
    def __init__(self, target):
        """`target` is a loopback port, or the path of a Unix socket."""
        self._target = target
        self._server = socket.create_server(("127.0.0.1", 0), backlog=512)
        self.port = self._server.getsockname()[1]
        self._sockets = set()
        self._up = True
        self._lose_answer_to = None
        self.lost_an_answer = threading.Event()
        self._hold = None
        self.holding, self._released = threading.Event(), threading.Event()
        threading.Thread(target=self._accept, daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.release()
        self.cut()
        _shut(self._server)
        self._server.close()

    def cut(self):
        self._up = False
        for connection in list(self._sockets):
            _shut(connection)

    def mend(self):
        self._up = True

    def lose_answer(self, request, answer=b""):
        """Once: pass on a message that holds `request`, then drop its answer and hang up."""
        self._lose_answer_to = (request, answer)

    def hold(self, request):
        """Keep back the messages that hold `request`, until `release`."""
        self._hold = request

    def release(self):
        self._released.set()

    def _accept(self):
        with suppress(OSError):
            while True:
                near, _ = self._server.accept()
                threading.Thread(target=self._serve, args=(near,), daemon=True).start()

    def _serve(self, near):
        is_unix = isinstance(self._target, str)
        with (
            suppress(OSError),
            near,
            socket.socket(socket.AF_UNIX if is_unix else socket.AF_INET) as far,
        ):
            if not self._up:
                return
            far.connect(self._target if is_unix else ("127.0.0.1", self._target))
            self._sockets |= {near, far}
            last_request = [b""]
            upstream = threading.Thread(target=self._requests, args=(near, far, last_request))
            upstream.start()
            self._answers(far, near, last_request)
            upstream.join()
            self._sockets -= {near, far}

    def _requests(self, near, far, last_request):
        with suppress(OSError):
            while data := near.recv(65536):
                last_request[0] = data
                if self._hold and self._hold in data:
                    self.holding.set()
                    self._released.wait()
                far.sendall(data)
        _shut(far)

    def _answers(self, far, near, last_request):
        with suppress(OSError):
            while data := far.recv(65536):
                wanted = self._lose_answer_to
                if wanted and wanted[0] in last_request[0] and wanted[1] in data:
                    self._lose_answer_to = None
                    self.lost_an_answer.set()
                    break
                near.sendall(data)
        _shut(near)


def _shut(connection):
    with suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)
