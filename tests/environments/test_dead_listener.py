"""A connection that listens dies, and nothing says so: no error, no reset, and no answer."""

import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
from psycopg.conninfo import conninfo_to_dict

from orchestrator import Client
from orchestrator.client import listener, watch
from orchestrator.db import channels
from orchestrator.testing import Gate, Reply
from tests.environments import flows
from tests.environments.flows import JOBS, TEXT
from tests.support.processes import until
from tests.support.served import Served


class Swallower:
    """A proxy. After `swallow`, a connection that has sent LISTEN carries nothing, for good."""

    def __init__(self, target):
        self.listening, self._dead, self._sockets = set(), set(), []
        self._target, self._swallowing = target, False
        self._server = socket.create_server(("127.0.0.1", 0))
        self.port = self._server.getsockname()[1]
        threading.Thread(target=self._accept, daemon=True).start()

    def swallow(self):
        self._swallowing = True
        self._dead |= self.listening

    def spare_new_ones(self):
        self._swallowing = False

    def close(self):
        for each in (self._server, *self._sockets):
            with suppress(OSError), each:
                each.shutdown(socket.SHUT_RDWR)

    def _accept(self):
        with suppress(OSError):
            while True:
                near, far = self._server.accept()[0], socket.socket(socket.AF_UNIX)
                self._sockets += [near, far]
                far.connect(self._target)
                for ends in ((near, far), (far, near)):
                    threading.Thread(target=self._pass, args=(near, *ends), daemon=True).start()

    def _pass(self, connection, source, sink):
        with suppress(OSError):
            while data := source.recv(65536):
                if b"LISTEN " in data:
                    (self._dead if self._swallowing else self.listening).add(connection)
                if connection not in self._dead:
                    sink.sendall(data)
            if connection not in self._dead:
                sink.shutdown(socket.SHUT_RDWR)


@pytest.fixture
def proxy(sandbox, monkeypatch):
    """Whatever the sandbox starts from now on goes through it."""
    monkeypatch.setattr(channels, "RELISTEN_EVERY", 1)
    monkeypatch.setattr(listener, "PATIENCE", 3)
    monkeypatch.setattr(watch, "RENEW_EVERY", 1)
    direct = conninfo_to_dict(sandbox.database_url)
    proxy = Swallower(f"{direct['host']}/.s.PGSQL.{direct['port']}")
    sandbox.database_url = f"postgres://{direct['user']}@127.0.0.1:{proxy.port}/{direct['dbname']}"
    yield proxy
    proxy.close()


def test_everything_goes_on_and_notifications_come_back(sandbox, proxy):
    provider = sandbox.provider
    with (
        Client(sandbox.database_url, sandbox.storage_url) as client,
        Served(sandbox) as served,
        sandbox.working(lease=4),
        ThreadPoolExecutor(2) as threads,
    ):
        http = served.http("ann")

        def follow_both(gates):
            """The library follows one job and the service another. Text opens each one's gate."""
            provider.always(lambda call: Reply(text=TEXT, stream_gate=gates[call.prompt]))
            calls = len(provider.calls)
            ours = client.enqueue("library", route="text")
            theirs = http.post(JOBS, json={"prompt": "service", "route": "text"}).json()
            provider.wait_for_calls(calls + 2)  # Now the worker must hear that they are followed.
            return [
                threads.submit(flows.followed_text, client, ours.id, gates["library"].open),
                threads.submit(flows.streamed_text, http, theirs["id"], gates["service"].open),
            ]

        def texts(streams):
            return [stream.result(60) for stream in streams]

        assert texts(follow_both({"library": Gate(), "service": Gate()})) == [TEXT, TEXT]
        until(lambda: len(proxy.listening) >= 3)
        proxy.swallow()

        gate = Gate()
        streams = follow_both({"library": gate, "service": gate})
        gate.open()
        assert texts(streams) == [TEXT, TEXT]
        provider.always(Reply(text=TEXT))
        assert client.wait(client.enqueue("a fox", route="text").id, 60).status == "succeeded"
        assert flows.streamed_chat(http, "text") == TEXT
        provider.always(Reply(gate=Gate()))
        job = client.enqueue("to be cancelled", route="text")
        provider.wait_until(lambda: provider.calls[-1].prompt == job.prompt)
        client.cancel(job.id)
        provider.wait_until(lambda: provider.calls[-1].abandoned)

        # These end only if their first half is heard while they run.
        streams = follow_both({"library": Gate(), "service": Gate()})
        proxy.spare_new_ones()
        assert texts(streams) == [TEXT, TEXT]
