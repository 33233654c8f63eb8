"""A TCP proxy on loopback that a test can cut, stall or silence, to give one process an outage."""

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
        self._answering, self._asking = threading.Event(), threading.Event()
        # Those whose answers go nowhere, and whether new ones join them.
        self._silent, self._silencing = set(), False
        self.mend()
        self._awaited = None
        self.lost_an_answer = threading.Event()
        self._hold = None
        self.holding, self._released = threading.Event(), threading.Event()
        threading.Thread(target=self._accept, daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.release()
        self.mend()
        self.cut()
        _shut(self._server)
        self._server.close()

    def cut(self):
        self._up = False
        for connection in list(self._sockets):
            _shut(connection)

    def stall(self, *, requests=False):
        """Keep answers back until `mend`, and perhaps requests too."""
        self._answering.clear()
        if requests:
            self._asking.clear()

    def silence(self):
        """Drop the answers, for good, of each connection that is open between now and `mend`."""
        self._silencing = True
        self._silent |= self._sockets

    def mend(self):
        self._up, self._silencing = True, False
        self._answering.set()
        self._asking.set()

    def lose_answer(self, request, answer=b""):
        """Once: pass on a message that holds `request`, then drop its answer and hang up."""
        self._awaited = request, answer, "hang up"

    def stall_after(self, request, answer=b""):
        """Likewise, but `stall` from that answer on."""
        self._awaited = request, answer, "stall"

    def silence_after(self, request, answer=b""):
        """Likewise, but that one connection gives no more answers, and stays open."""
        self._awaited = request, answer, "silence"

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
            near.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self._sockets |= {near, far}
            if self._silencing:
                self._silent.add(near)
            last_request = [b""]
            upstream = threading.Thread(target=self._requests, args=(near, far, last_request))
            upstream.start()
            self._answers(far, near, last_request)
            upstream.join()
            self._sockets -= {near, far}
            self._silent -= {near, far}

    def _requests(self, near, far, last_request):
        with suppress(OSError):
            while data := near.recv(65536):
                last_request[0] = data
                if self._hold and self._hold in data:
                    self.holding.set()
                    self._released.wait()
                self._asking.wait()
                far.sendall(data)
        _shut(far)

    def _answers(self, far, near, last_request):
        with suppress(OSError):
            while data := far.recv(65536):
                awaited = self._awaited
                if awaited and awaited[0] in last_request[0] and awaited[1] in data:
                    self._awaited = None
                    self.lost_an_answer.set()
                    if awaited[2] == "hang up":
                        break
                    self.stall() if awaited[2] == "stall" else self._silent.add(near)
                self._answering.wait()
                if near not in self._silent:
                    near.sendall(data)
        if near not in self._silent:
            _shut(near)


def _shut(connection):
    with suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)
