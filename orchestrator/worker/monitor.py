"""A worker's port for metrics and health checks. Threads serve it, so a stuck loop can be told."""

import asyncio
import socket
import sys
import threading
import time
from collections.abc import Callable
from socketserver import ThreadingTCPServer
from typing import Any, Self

from prometheus_client import MetricsHandler

from orchestrator import probes
from orchestrator.domain.errors import ConfigError, OrchestratorError
from orchestrator.settings import Settings
from orchestrator.worker.metrics import Metrics
from orchestrator.worker.patience import keep_doing, log
from orchestrator.worker.runtime import Runtime

BEAT_EVERY = 0.25
STUCK_AFTER = 10.0


class Monitor:
    def __init__(
        self, host: str, port: int, settings: Settings, takes_jobs: Callable[[], bool]
    ) -> None:
        self.metrics = Metrics()
        self._takes_jobs = takes_jobs
        self._database = probes.Probe(settings, lambda pool: None)
        self._runtime: Runtime | None = None
        self._beat_at = time.monotonic()
        try:
            self._server = _Server(host, port, self)
        except OSError as error:
            raise ConfigError(f"cannot serve metrics on {host}, port {port}: {error}") from None

    async def __aenter__(self) -> Self:
        self._beating = asyncio.create_task(keep_doing("monitoring", self._beat))
        threading.Thread(target=self._server.serve_forever, args=[0.1], daemon=True).start()
        log.info("serving metrics", extra={"url": self._server.url})
        return self

    async def __aexit__(self, *error: object) -> None:
        self._beating.cancel()
        with self._server:
            await asyncio.to_thread(self._server.shutdown)

    def watch(self, runtime: Runtime) -> None:
        self._runtime = runtime
        runtime.jobs.observers.append(self.metrics)

    def why_unhealthy(self) -> str | None:
        is_stuck = time.monotonic() - self._beat_at > STUCK_AFTER
        return "the event loop is stuck" if is_stuck else None

    def why_unready(self) -> str | None:
        if not self._runtime or not self._takes_jobs():
            return "it is starting or stopping"
        if not self._runtime.objects.writable:
            return "it cannot write to the store"
        try:
            self._database.start().result(probes.PATIENCE)
        except (OrchestratorError, TimeoutError):
            return "it cannot use the database"
        return self.why_unhealthy()

    async def _beat(self) -> None:
        self._beat_at = time.monotonic()
        if self._runtime:
            self.metrics.look_at(self._runtime)
        await asyncio.sleep(BEAT_EVERY)


class _Server(ThreadingTCPServer):
    allow_reuse_address = daemon_threads = True
    request_queue_size = 64

    def __init__(self, host: str, port: int, monitor: Monitor) -> None:
        self.monitor = monitor
        is_v6 = ":" in host
        self.address_family = socket.AF_INET6 if is_v6 else socket.AF_INET
        super().__init__((host, port), _Handler.factory(monitor.metrics.registry))
        self.url = f"http://{f'[{host}]' if is_v6 else host}:{self.server_address[1]}"

    def handle_error(self, request: Any, client_address: Any) -> None:
        if not isinstance(sys.exception(), OSError):  # Which is a caller that hung up.
            log.exception("the metrics port has a fault")


class _Handler(MetricsHandler):
    server: _Server
    timeout = 10

    def do_GET(self) -> None:  # noqa: N802
        path, monitor = self.path.partition("?")[0], self.server.monitor
        checks = {"/healthz": monitor.why_unhealthy, "/readyz": monitor.why_unready}
        if path == "/metrics":
            super().do_GET()
        elif path not in checks:
            self._answer(404, "there are /metrics, /healthz and /readyz")
        elif problem := checks[path]():
            self._answer(503, problem)
        else:
            self._answer(200, "ok")

    def _answer(self, status: int, text: str) -> None:
        self.send_response(status)
        self.send_header("content-type", "text/plain")
        self.end_headers()
        self.wfile.write(f"{text}\n".encode())
