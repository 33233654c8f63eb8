"""A remote provider, its servers, and peers: the real command, or one that a test speaks for."""

import json
import secrets
import threading
from contextlib import suppress
from functools import cached_property
from queue import Queue

from websockets.exceptions import ConnectionClosed
from websockets.sync.client import connect

from orchestrator.client import reports
from tests.local.stage import MODEL
from tests.support.processes import until


class Pool:
    def __init__(self, sandbox, cli, stage, stack):
        self.sandbox, self.cli, self.stage, self._stack = sandbox, cli, stage, stack
        self.apply()

    def apply(self, entry="", *, kind="text", route="", member="", paid=False):
        """The route `main`, on the remote provider `pool` and, if `paid`, a second tier."""
        backup = ', { provider = "paid", model = "m", tier = 1 }' if paid else ""
        self.sandbox.apply(f"""
            [providers]
            paid = {{ kind = "openai", base_url = "{{simulator}}/paid/v1" }}
            other = {{ kind = "remote" }}
            [providers.pool]
            kind = "remote"
            {entry}
            [routes.main]
            kind = "{kind}"
            {route}
            members = [{{ provider = "pool" {member and ","} {member} }}{backup}]
        """)

    @cached_property
    def key(self):
        return self.sandbox.client.create_key(worker="pool")

    @cached_property
    def server(self):
        return self.cli.serve()

    @property
    def url(self):
        return self.server[1].replace("http", "ws", 1)

    def connect(self, *arguments, url=None, key=None, model=None, **env):
        """The real command. Unless a model is named, with the scripted one."""
        scripted = [MODEL, "--device", "cpu", "--option", f"stage={self.stage.address}"]
        env["ORCHESTRATOR_WORKER_KEY"] = key or self.key.secret
        spec = [model] if model else scripted
        return self.cli.start("connect", url or self.url, "--model", *spec, *arguments, **env)

    def by_hand(self, url=None, key=None, **hello):
        peer = HandPeer(url or self.url, key or self.key.secret, **hello)
        self._stack.callback(peer.drop)
        return peer

    def peers(self):
        return {
            peer["name"]: peer for peer in reports.status(self.sandbox.client._backend)["peers"]
        }

    def until_state(self, name, state):
        until(lambda: self.peers().get(name, {}).get("state") == state)


class HandPeer:
    """Written from docs/peer-protocol.md alone, on another WebSocket library."""

    def __init__(self, url, key, pings=True, reads=True, **hello):
        headers = {"Authorization": f"Bearer {key}"}
        self.socket = connect(
            f"{url}/v1/peers", additional_headers=headers, max_size=None, legacy=True
        )
        self.hello = {"version": 1, "session": secrets.token_hex(16), "slots": 1} | hello
        self._inbox = Queue()
        self._sending = threading.RLock()
        self._pings = pings
        if reads:
            threading.Thread(target=self._read, daemon=True).start()
        self.send("hello", **{"name": "hand", "model": "m"} | self.hello)

    def send(self, type, **fields):
        self.send_frame(json.dumps({"type": type, **fields}))

    def send_frame(self, frame):
        with self._sending, suppress(ConnectionClosed):
            self.socket.send(frame)

    def answer(self, job, *blobs, **fields):
        with self._sending:
            self.send("result", id=job["id"], sizes=list(map(len, blobs)), **fields)
            for blob in blobs:
                for start in range(0, len(blob), 500_000):
                    self.send_frame(blob[start : start + 500_000])

    def expect(self, type):
        """The next message, after any welcome. A close is one, with its `code` and `reason`."""
        message = self._inbox.get(timeout=60)
        if message["type"] == "welcome" != type:
            return self.expect(type)
        assert message["type"] == type, message
        return message

    def next_job(self):
        while (message := self._inbox.get(timeout=60))["type"] in ("welcome", "release"):
            pass
        assert message["type"] == "job", message
        return message

    def drop(self):
        self.socket.close_socket()

    def _read(self):
        try:
            while True:
                message = json.loads(self.socket.recv())
                if message["type"] == "job":
                    sizes = [each["size"] for each in message["inputs"]] + [
                        message["mask_size"] or 0
                    ]
                    message["blobs"] = list(map(self._blob, sizes))
                if message["type"] != "ping":
                    self._inbox.put(message)
                if self._pings:
                    self.send("ping")
        except ConnectionClosed as closed:
            said = closed.rcvd
            self._inbox.put(
                {"type": "close", "code": said and said.code, "reason": said and said.reason}
            )

    def _blob(self, size):
        data = b""
        while len(data) < size:
            data += self.socket.recv()
        return data
