"""The test's side of the scripted model."""

import json
import threading
from contextlib import suppress
from multiprocessing.connection import Client, Listener
from pathlib import Path
from types import SimpleNamespace

from orchestrator.client import reports
from tests.support.processes import until

MODEL = "tests.local.scripted:Scripted"


class Stage:
    """Hears the scripted model. A batch with `hold` in a prompt waits for the test to let it go."""

    def __init__(self, sandbox, address):
        self.address = address
        # What to answer to the next loads: "hold", "fail" or "crash".
        self.load_orders = []
        self.events = []
        self._sandbox = sandbox
        self._changed = threading.Condition()
        self._listener = Listener(address, backlog=16)
        self._thread = threading.Thread(target=self._listen)
        self._thread.start()

    def apply(self, entry="", *, kind="text", route="", member="", paid=False, **options):
        """The route `main`, on the local provider `gpu` and, if `paid`, a second tier."""
        options = ", ".join(
            f"{name} = {json.dumps(value)}"
            for name, value in {"stage": self.address, **options}.items()
        )
        devices = "" if "devices" in entry else 'devices = ["cpu"]'
        backup = ', { provider = "paid", model = "m", tier = 1 }' if paid else ""
        self._sandbox.apply(f"""
            [providers.gpu]
            kind = "local"
            model = "{MODEL}"
            options = {{ {options} }}
            {devices}
            {entry}
            [providers.paid]
            kind = "openai"
            base_url = "{{simulator}}/paid/v1"
            [routes.main]
            kind = "{kind}"
            {route}
            members = [{{ provider = "gpu" {member and ","} {member} }}{backup}]
        """)

    def heard(self, what):
        return [event for event in self.events if event.what == what]

    @property
    def batches(self):
        return [event.prompts for event in self.heard("batch")]

    def wait_for(self, what, number=1):
        """The event of that kind and number, from 1."""
        with self._changed:
            assert self._changed.wait_for(lambda: len(self.heard(what)) >= number, 60), self.events
        return self.heard(what)[number - 1]

    def close(self):
        with Client(self.address) as last:
            last.send(None)
        self._thread.join()
        self._listener.close()
        for event in self.events:
            event.go()

    def _listen(self):
        while True:
            connection = self._listener.accept()
            with suppress(EOFError, OSError):
                if (facts := connection.recv()) is None:
                    return connection.close()
                self._take(SimpleNamespace(**facts, go=_answerer(connection)))

    def _take(self, event):
        order = self.load_orders.pop(0) if event.what == "load" and self.load_orders else None
        words = " ".join(getattr(event, "prompts", [])).split()
        if "hold" not in (order, *words) and event.what != "step":
            event.go(order)
        with self._changed:
            self.events.append(event)
            self._changed.notify_all()


def _answerer(connection):
    def go(order=None):
        with suppress(OSError), connection:
            connection.send(order)

    return go


def enqueue(client, *prompts, **options):
    return client.enqueue_many({"prompt": prompt, **options} for prompt in prompts)


def is_alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def status(client):
    return reports.status(client._backend)


def processes(client):
    return status(client)["processes"]


def wait_until_queued(client, depth):
    """Until that many claimed requests wait for the model."""
    until(lambda: [each["queue_depth"] for each in processes(client)][:1] == [depth])
