"""A trace, from the caller through the queue to the provider."""

import asyncio
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from signal import SIGTERM

import httpx
import pytest
from fastapi import FastAPI
from opentelemetry import baggage, context, trace
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from orchestrator import AsyncClient
from orchestrator.testing import Reply
from tests.support.monitored import url_of, without_packages
from tests.support.processes import until
from tests.support.samples import picture, routes
from tests.support.served import Served

TRACE, CALLER = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"
PARENT = f"00-{TRACE}-{CALLER}-01"
CHAT = {"model": "text", "messages": [{"role": "user", "content": "a private fox"}]}


@pytest.fixture(autouse=True)
def no_collector_of_the_developers(monkeypatch):
    for name in [name for name in os.environ if name.startswith("OTEL_")]:
        monkeypatch.delenv(name)


@pytest.fixture
def collector(cli):
    """Receives OTLP over HTTP from the commands. `spans` are by their service's name."""

    class Receive(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["content-length"]))
            server.received += body
            for part in ExportTraceServiceRequest.FromString(body).resource_spans:
                spans = server.spans.setdefault(attributes(part.resource)["service.name"], [])
                spans += [span for scope in part.scope_spans for span in scope.spans]
            self.send_response(200)
            self.end_headers()

    with ThreadingHTTPServer(("127.0.0.1", 0), Receive) as server:
        server.received, server.spans = b"", {}
        threading.Thread(target=server.serve_forever, args=[0.05]).start()
        cli.env["OTEL_EXPORTER_OTLP_ENDPOINT"] = f"http://127.0.0.1:{server.server_port}"
        cli.env["OTEL_BSP_SCHEDULE_DELAY"] = "600000"  # So that only the exit sends them.
        yield server
        server.shutdown()


@pytest.fixture
def exported(monkeypatch):
    """This process's tracer provider, which the public way can set only once."""
    provider, exporter = TracerProvider(shutdown_on_exit=False), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    monkeypatch.setattr(trace, "_TRACER_PROVIDER", provider)
    return exporter.get_finished_spans


def attributes(holder):
    return {a.key: getattr(a.value, a.value.WhichOneof("value")) for a in holder.attributes}


def stored(sql):
    rows = sql("SELECT traceparent FROM orchestrator.generations ORDER BY id")
    return [row["traceparent"] for row in rows]


def test_a_trace_goes_from_an_http_caller_to_the_provider(
    sandbox, client, cli, collector, monkeypatch
):
    sandbox.apply(routes("a", "b, tier = 1", kind="image", b='api_key_env = "B_KEY"'))
    a, b = map(sandbox.simulator.provider, "ab")
    a.always(Reply.error(401, message="private words"))
    worker, server = cli.worker(B_KEY="sk-private-key"), cli.start("serve", "--port", 0)
    key = client.create_key(owner="private-owner").secret
    headers = {"authorization": f"Bearer {key}", "prefer": "wait"}
    with httpx.Client(base_url=url_of(server, "listening"), headers=headers, timeout=60) as http:
        traced = {"traceparent": PARENT, "baggage": "user=private"}
        job = http.post("/v1/generations", json={"prompt": "a private fox"}, headers=traced).json()
        link = http.get(f"/v1/generations/{job['id']}/outputs/0/link").json()["url"]
        assert http.get(link).is_success and http.get("/healthz").is_success
        assert http.get("/v1/generations?owner=private-owner").is_success
    for process in (worker, server):
        process.signal(SIGTERM)
        assert process.exit_code() == 0

    request, *others = collector.spans["orchestrator-serve"]
    assert (request.name, request.parent_span_id.hex()) == ("POST /v1/generations", CALLER)
    assert len(others) == 3
    failed, succeeded = collector.spans["orchestrator-worker"]
    for span, provider in ((failed, a), (succeeded, b)):
        assert (span.trace_id.hex(), span.parent_span_id) == (TRACE, request.span_id)
        [call] = provider.calls
        assert call.headers["traceparent"] == f"00-{TRACE}-{span.span_id.hex()}-01"
        assert "baggage" not in call.headers
    assert attributes(failed) == {
        "orchestrator.job.id": job["id"],
        "orchestrator.route": "main",
        "orchestrator.provider": "a",
        "orchestrator.model": "m",
        "orchestrator.attempt": 1,
        "orchestrator.outcome": "failed",
        "error.type": "unauthorized",
    }
    assert (failed.status.code, succeeded.status.code) == (failed.status.STATUS_CODE_ERROR, 0)
    for secret in ("private", key, link.rpartition(".")[2]):
        assert secret.encode() not in collector.received


def test_both_clients_and_a_worker_use_the_applications_provider(sandbox, client, exported):
    async def enqueue():
        async with AsyncClient(sandbox.database_url, sandbox.storage_url) as other:
            return await other.enqueue("a fox", route="image", inputs=[picture()])

    tracer = trace.get_tracer("application")
    with tracer.start_as_current_span("first") as first:
        jobs = [client.enqueue("a fox", route="text", key="k")]
    with tracer.start_as_current_span("second") as second:
        assert client.enqueue("a fox", route="text", key="k").id == jobs[0].id
        jobs.append(asyncio.run(enqueue()))
    jobs.append(client.enqueue("a fox", route="text"))
    token = context.attach(baggage.set_baggage("user", "ann"))
    with tracer.start_as_current_span("the worker's own"):
        for job in jobs:
            sandbox.worker().process_one(job.id)
    context.detach(token)

    parents = [span.parent for span in exported() if span.name.startswith("attempt")]
    assert [parent and parent.span_id for parent in parents] == [
        first.context.span_id,
        second.context.span_id,
        None,
    ]
    assert ["baggage" in call.headers for call in sandbox.provider.calls] == [False] * 3


def test_a_download_carries_no_trace(sandbox, client, exported):
    heard = []

    class Image(BaseHTTPRequestHandler):
        def do_GET(self):
            heard.append(self.headers["traceparent"])
            self.send_response(200)
            self.end_headers()
            self.wfile.write(picture())

    with ThreadingHTTPServer(("127.0.0.1", 0), Image) as host:
        threading.Thread(target=host.handle_request, daemon=True).start()
        place = f"127.0.0.1:{host.server_port}"
        sandbox.apply(routes("a", kind="image", a=f'download_hosts = ["{place}"]'))
        provider = sandbox.simulator.provider("a")
        provider.script(Reply(json={"data": [{"url": f"http://{place}/fox.png"}]}))
        assert sandbox.worker().process_one(client.enqueue("a fox").id).status == "succeeded"
    assert provider.calls[0].headers["traceparent"] and heard == [None]


def test_a_server_that_does_not_trace_passes_the_header_on(served, sandbox, sql):
    with sandbox.working():
        for given in (PARENT, "nonsense"):
            headers = {"traceparent": given}
            assert served.http().post("/v1/chat/completions", json=CHAT, headers=headers).is_success
    assert stored(sql) == [PARENT, None]
    assert ["traceparent" in call.headers for call in sandbox.provider.calls] == [False] * 2


def test_a_link_stays_out_of_the_spans_of_an_app_that_mounts_the_service(sandbox, exported):
    def mounted(app):
        outer = FastAPI()
        outer.mount("/ai", app)
        return outer

    with Served(sandbox, mounted, "/ai") as served:
        httpx.get(f"{served.url}/v1/links/private?more=private")
        until(lambda: any(span.name == "GET /ai/v1/links/{token}" for span in exported()))
    assert not any("private" in span.to_json() for span in exported())


def test_what_cannot_be_exported_is_an_error(cli, collector, monkeypatch):
    assert "http/protobuf" in cli("worker", code=2, OTEL_EXPORTER_OTLP_PROTOCOL="grpc").stderr
    assert "http://" in cli("worker", code=2, OTEL_EXPORTER_OTLP_ENDPOINT="no-scheme").stderr
    without_packages(monkeypatch, "opentelemetry")
    assert "the extra `tracing`" in cli("worker", code=2).stderr
    cli("worker", "--drain", OTEL_TRACES_EXPORTER="none")


def test_nothing_is_imported_unasked(sandbox):
    code = """if True:
        import sys
        from orchestrator import AsyncClient, Client, Worker
        Client().enqueue("a fox", route="text")
        Worker().run(drain=True)
        print(*sys.modules)"""
    printed = subprocess.check_output([sys.executable, "-c", code], env=os.environ | sandbox.env)
    assert len(sandbox.provider.calls) == 1
    assert not {b"opentelemetry", b"prometheus_client"} & set(printed.split())
