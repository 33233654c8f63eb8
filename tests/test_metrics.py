"""A worker's metrics and health checks."""

import asyncio
import logging
import socket
from signal import SIGCONT, SIGSTOP, SIGTERM

import httpx
import pytest

from orchestrator import ConfigError
from orchestrator.testing import Gate, Reply
from orchestrator.worker import monitor
from tests.local.conftest import stage  # noqa: F401
from tests.support.monitored import Scrape, url_of, without_packages
from tests.support.processes import until
from tests.support.samples import routes


class Monitored:
    def __init__(self, cli, *arguments):
        self.process = cli.start("worker", "--metrics-port", 0, *arguments)
        self.url = url_of(self.process, "serving metrics")

    def scrape(self):
        return Scrape(httpx.get(f"{self.url}/metrics"))

    def wait_for(self, name, value, **labels):
        until(lambda: self.scrape()(f"worker_{name}", **labels) == value)

    def health(self):
        paths = ("/healthz", "/readyz")
        return tuple(httpx.get(self.url + path, timeout=30).status_code for path in paths)


def test_attempts_are_counted_with_no_extra_installed(sandbox, client, cli, monkeypatch):
    without_packages(monkeypatch, "fastapi", "starlette", "uvicorn", "opentelemetry")
    sandbox.apply(routes("a", "b, tier = 1, cost = 0.25"))
    sandbox.simulator.provider("a").always(Reply.error(401))
    sandbox.simulator.provider("b").script(Reply(), Reply(gate=Gate()))
    worker = Monitored(cli, "--concurrency", 7)
    assert worker.url.startswith("http://127.0.0.1:")
    client.wait(client.enqueue("a fox", owner="ann").id, 30)
    held = client.enqueue("a fox")
    sandbox.simulator.provider("b").wait_for_calls(2)
    worker.wait_for("jobs_in_flight", 1)
    client.cancel(held.id)
    worker.wait_for("jobs_in_flight", 0)

    seen = worker.scrape()
    assert seen("worker_attempts_total", provider="a", outcome="failed", code="unauthorized") >= 1
    for outcome in ("succeeded", "cancelled"):
        assert seen("worker_attempts_total", route="main", provider="b", outcome=outcome) == 1
    assert seen("worker_jobs_finished_total") == 1
    assert seen("worker_cost_usd_total", provider="b") == 0.25
    assert seen("worker_call_duration_seconds_count", provider="b") == 1
    assert seen("worker_queue_wait_seconds_bucket", le="300.0") == 2
    assert seen("worker_queue_wait_seconds_sum") > 0
    assert (seen("worker_capacity_jobs"), seen("worker_leases_lost_total")) == (7, 0)
    assert '"ann"' not in seen.text and "fox" not in seen.text
    assert httpx.get(f"{worker.url}/other").status_code == 404


def test_a_lost_lease_is_counted(sandbox, client, cli):
    sandbox.provider.script(Reply(gate=Gate()))
    worker = Monitored(cli, "--lease", 1)
    job = client.enqueue("a fox", route="text")
    sandbox.provider.wait_for_calls(1)
    worker.process.signal(SIGSTOP)
    with sandbox.working(lease=1):
        client.wait(job.id, 60)
    worker.process.signal(SIGCONT)
    worker.wait_for("leases_lost_total", 1)


def test_batches_stay_counted_after_an_unload(sandbox, client, cli, stage):  # noqa: F811
    stage.apply("max_batch = 3\nmax_wait = 60")
    jobs = client.enqueue_many([{"prompt": prompt} for prompt in "abc"])
    worker = Monitored(cli, "--local", "gpu")
    client.wait_many(jobs, 60)
    worker.wait_for("model_processes", 1, provider="gpu", state="idle")
    sandbox.apply(routes("a"))
    worker.wait_for("model_processes", 0, provider="gpu")
    seen = worker.scrape()
    assert (seen("worker_model_batches_total"), seen("worker_model_requests_total")) == (1, 3)


def test_health_from_start_to_stop(sandbox, client, cli, database_proxy):
    database_proxy.cut()
    worker = Monitored(cli)
    worker.process.wait_for("retrying")
    assert worker.health() == (200, 503)
    database_proxy.mend()
    until(lambda: worker.health() == (200, 200))
    database_proxy.cut()
    assert worker.health() == (200, 503)
    database_proxy.mend()

    sandbox.provider.script(Reply(gate=(gate := Gate())))
    client.enqueue("a fox", route="text")
    sandbox.provider.wait_for_calls(1)
    worker.process.signal(SIGTERM)
    worker.process.wait_for("finishing the jobs in flight")
    assert worker.health() == (200, 503)
    gate.open()
    assert worker.process.exit_code() == 0


def test_it_is_not_ready_while_it_cannot_store(s3_sandbox, bare_cli, store_proxy):
    worker = Monitored(bare_cli)
    until(lambda: worker.health() == (200, 200))
    store_proxy.cut()
    s3_sandbox.client.enqueue("a fox", route="image")
    until(lambda: worker.health() == (200, 503))
    store_proxy.mend()
    until(lambda: worker.health() == (200, 200))


def test_a_stuck_loop_is_unhealthy(sandbox, monkeypatch, caplog):
    monkeypatch.setattr(monitor, "STUCK_AFTER", 0.5)
    caplog.set_level(logging.INFO, "orchestrator.worker")
    worker = sandbox.worker(metrics_port=0)

    def wait_for_status(status):
        url = until(lambda: [record.url for record in caplog.records if hasattr(record, "url")])[0]
        until(lambda: httpx.get(f"{url}/healthz").status_code == status)
        return url

    async def main():
        running = asyncio.create_task(worker.run_async())
        await asyncio.to_thread(wait_for_status, 200)
        wait_for_status(503)  # On the loop, which it blocks.
        url = await asyncio.to_thread(wait_for_status, 200)
        worker.stop()
        await running
        return url

    url = asyncio.run(main())
    socket.create_server(("127.0.0.1", httpx.URL(url).port)).close()  # The port is free again.


def test_a_port_that_cannot_be_used(sandbox, cli):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        said = cli("worker", "--metrics-port", port, code=2).stderr
    assert f"cannot serve metrics on 127.0.0.1, port {port}" in said and "in use" in said
    for options in ({"metrics_port": 70_000}, {"metrics_port": 0, "metrics_host": ""}):
        with pytest.raises(ConfigError, match="the metrics"):
            sandbox.worker(**options)
