"""Runs what a container or a unit would, as a plain process on loopback."""

import re
from contextlib import suppress

import httpx

from orchestrator.routing.entries import ProviderEntry
from orchestrator.server.serving import GRACE
from orchestrator.worker.runtime import LAST_DELIVERIES, LAST_WRITES
from tests.support.processes import until
from tests.support.s3 import free_port


class Daemon:
    """`worker` or `serve`, with a free port in place of the one that its arguments name."""

    def __init__(self, cli, arguments, env):
        [self.stated_port] = map(int, re.findall(r"-port=(\d+)", " ".join(arguments)))
        self._port = free_port()
        self.process = cli.start(*map(self.here, arguments), **env)
        self.url = f"http://127.0.0.1:{self._port}"
        self.wait_for("/readyz")

    def here(self, text):
        on_loopback = text.replace("0.0.0.0", "127.0.0.1")
        return on_loopback.replace(str(self.stated_port), str(self._port))

    def wait_for(self, path):
        """On a busy machine, a check may fail for a moment even after one has passed."""

        def answers():
            assert self.process.popen.poll() is None, "".join(self.process.lines)
            with suppress(httpx.TransportError):
                return httpx.get(self.url + path, timeout=60).status_code == 200

        until(answers)


def is_open_to_others(arguments):
    return any(argument.endswith("-host=0.0.0.0") for argument in arguments)


def longest_stop(arguments):
    last_writes = 2 * LAST_WRITES + LAST_DELIVERIES
    if arguments[0] == "serve":
        return GRACE + last_writes
    [grace] = map(int, re.findall(r"--grace=(\d+)", " ".join(arguments)))
    assert grace > ProviderEntry.model_fields["timeout"].default
    return grace + last_writes


def simulated(routes, simulator):
    """A shipped routes file, with the simulator as its provider and a model that needs no GPU."""
    simulator.provider("openai")
    routes = routes.replace(
        "[providers.openai]", f'[providers.openai]\nbase_url = "{simulator.url}/openai/v1"'
    )
    return re.sub(r'"diffusers:.*"', '"tests.peers.painter:Painter"', routes)
