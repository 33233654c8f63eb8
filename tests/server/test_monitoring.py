"""The service's health checks and metrics."""

from concurrent.futures import ThreadPoolExecutor
from signal import SIGTERM

import httpx
import pytest
from fastapi import FastAPI, WebSocket
from starlette.testclient import TestClient

from orchestrator import AsyncClient
from orchestrator.server import create_app
from orchestrator.testing import Gate, Reply
from tests.support.monitored import Scrape, before_the_command, url_of
from tests.support.processes import until
from tests.support.samples import routes
from tests.support.served import Served

REQUESTS = "http_request_duration_seconds_count"


def bearer(key):
    return {"authorization": f"Bearer {key.secret}"}


def test_only_metrics_need_a_key(served):
    for path in ("/healthz", "/readyz"):
        assert httpx.get(served.url + path).json() == {"status": "ok"}
    assert httpx.get(f"{served.url}/metrics").status_code == 401
    assert served.http("ann").get("/metrics").status_code == 403
    assert Scrape(served.http().get("/metrics"))("database_up") == 1


def test_a_scrape_gives_the_fleet(served, sandbox, client):
    sandbox.apply(routes("a", "b, tier = 1, cost = 0.25", b="daily_budget = 2"))
    sandbox.simulator.provider("a").always(Reply.error(401))
    sandbox.simulator.provider("b").script(Reply(), Reply(gate=Gate()))
    with sandbox.working(concurrency=1):
        client.wait(client.enqueue("a fox", owner="ann").id, 30)
        client.enqueue_many([{"prompt": "a fox", "owner": "ann"}] * 3)
        sandbox.simulator.provider("b").wait_for_calls(2)
        seen = Scrape(served.http().get("/metrics"))

    assert (seen("jobs_queued", route="main"), seen("jobs_running", route="main")) == (2, 1)
    assert 0 < seen("oldest_queued_age_seconds", route="main") < 120
    assert [seen("members", provider=name, state="down") for name in "ab"] == [1, 0]
    assert seen("breakers", provider="a", state="open") == 1
    assert (seen("workers"), seen("workers_capacity_jobs")) == (1, 1)
    assert [seen("provider_spent_today_usd", provider=name) for name in "ab"] == [0, 0.25]
    assert (seen("provider_daily_budget_usd"), seen("provider_reserved_usd")) == (2, 0.25)
    assert '"ann"' not in seen.text and "fox" not in seen.text


def test_requests_are_counted_by_template_in_each_app_apart(served, sandbox, client):
    def mounted(app):
        outer = FastAPI()
        outer.mount("/ai", app)
        return outer

    with Served(sandbox, mounted, "/ai") as other:
        for service, count in ((served, 1), (other, 2)):
            http = service.http()
            for number in range(count):
                job = client.cancel(client.enqueue("a fox", route="text").id)
                assert "finished" in http.get(f"/v1/generations/{job.id}/events").text
                http.request("PROPFIND", f"/made-up-{number}")
            seen = Scrape(http.get("/metrics"))
            assert seen(REQUESTS, route="/v1/generations/{id}/events", status="200") == count
            assert seen(REQUESTS, method="other", route="unmatched", status="404") == count
            assert seen(REQUESTS) == 2 * count


def test_faults_are_counted_and_websockets_pass(sandbox, client):
    app = create_app(AsyncClient(sandbox.database_url, sandbox.storage_url))

    @app.get("/broken")
    async def broken():
        raise ValueError

    @app.websocket("/greeting")
    async def greet(socket: WebSocket):
        await socket.accept()
        await socket.send_text("hello")

    with TestClient(app, raise_server_exceptions=False) as http:
        with http.websocket_connect("/greeting") as socket:
            assert socket.receive_text() == "hello"
        assert http.get("/broken").status_code == 500
        scrape = http.get("/metrics", headers=bearer(client.create_key(admin=True)))
        assert Scrape(scrape)(REQUESTS, route="/broken", status="500") == 1
        http.portal.call(app.state.client.close)


def test_another_schema_is_not_ready(served, sql):
    assert served.http().get("/readyz").status_code == 200
    sql("UPDATE orchestrator.alembic_version SET version_num = '9999'")
    answer = httpx.get(f"{served.url}/readyz")
    assert (answer.status_code, answer.json()["error"]["code"]) == (503, "unavailable")
    assert "9999" not in answer.text


@pytest.mark.parametrize("outage", ["refusing", "silent"])
def test_an_outage_of_the_database(client, cli, database_proxy, monkeypatch, outage):
    before_the_command(monkeypatch, "from orchestrator import probes; probes.PATIENCE = 2")
    server = cli.start("serve", "--port", 0)
    known, revoked, unseen = (client.create_key(admin=True) for _ in range(3))
    with httpx.Client(base_url=url_of(server, "listening"), timeout=30) as http:

        def scrape(key):
            return http.get("/metrics", headers=bearer(key))

        until(lambda: scrape(known).is_success and scrape(revoked).is_success)
        client.revoke_key(revoked.id)
        assert scrape(revoked).status_code == 401

        database_proxy.cut() if outage == "refusing" else database_proxy.hold(b"SELECT")
        with ThreadPoolExecutor(4) as threads:
            ready = threads.submit(http.get, "/readyz")
            answer, *refused = threads.map(scrape, [known, revoked, unseen])
        assert (Scrape(answer)("database_up"), Scrape(answer)("workers")) == (0, None)
        assert Scrape(answer)(REQUESTS, route="/metrics", status="401") == 1
        for each in (ready.result(), *refused):
            assert (each.status_code, each.json()["error"]["code"]) == (503, "unavailable")
            assert str(database_proxy.port) not in each.text
        assert http.get("/healthz").status_code == 200

        database_proxy.mend()
        database_proxy.release()
        until(lambda: http.get("/readyz").is_success and Scrape(scrape(known))("database_up"))
    server.signal(SIGTERM)
    assert server.exit_code() == 0
