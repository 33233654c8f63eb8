"""deploy/monitoring, with promtool and the metrics of a real worker and server."""

import json
import re
from pathlib import Path

import httpx
import yaml

from orchestrator.testing import Reply
from tests.deploy.tools import DEPLOY, ROOT, run
from tests.support.monitored import Scrape, url_of
from tests.support.processes import until

ALERTS = DEPLOY / "monitoring/alerts.yaml"
CASES = Path(__file__).with_name("alert_cases.yaml")
RULES = yaml.safe_load(ALERTS.read_text())["groups"][0]["rules"]
DASHBOARD = (DEPLOY / "monitoring/dashboard.json").read_text()
TARGETS = [target for panel in json.loads(DASHBOARD)["panels"] for target in panel["targets"]]
SELECTOR = re.compile(r"orchestrator_\w+(?:\{.*?\})?")
ROUTES = """
providers.p = { kind = "openai", base_url = "{simulator}/p/v1", daily_budget = 5 }
providers.gpu = { kind = "local", model = "tests.peers.painter:Painter", devices = ["cpu"] }
routes.image = { kind = "image", members = [{ provider = "gpu" }] }
webhooks.app = { url = "{simulator}/hook", secret_env = "NOT_SET_SO_NOTHING_IS_SENT" }
[routes.text]
kind = "text"
max_failover = 0
members = [{ provider = "p", model = "m", cost = 1 }]
"""


def test_each_alert_fires_when_it_should_and_only_then():
    run("promtool", "check", "rules", ALERTS)
    run("promtool", "test", "rules", CASES)
    cases = yaml.safe_load(CASES.read_text())["tests"]
    checks = [check for case in cases for check in case["alert_rule_test"]]
    fired = {check["alertname"] for check in checks if check.get("exp_alerts")}
    quiet = {check["alertname"] for check in checks if not check.get("exp_alerts")}
    assert fired == quiet == {rule["alert"] for rule in RULES}


def real_samples(sandbox, served, cli):
    sandbox.apply(ROUTES)
    sandbox.simulator.provider("p").script(Reply(hang_up="before"))
    worker = cli.worker("--local", "gpu", "--metrics-port", 0, PYTHONPATH=ROOT)
    jobs = [sandbox.client.enqueue("a 1", route=route) for route in ("text", "text", "image")]
    sandbox.client.wait_many(jobs, 60)
    url, admin = url_of(worker, "serving metrics"), served.http()

    def scrape():
        return Scrape(httpx.get(f"{url}/metrics"))

    until(lambda: scrape()("worker_jobs_finished_total") == 3)
    until(lambda: scrape()("worker_model_batches_total"))
    admin.get("/v1/generations")
    system = until(lambda: (s := Scrape(admin.get("/metrics")))("database_up") and s)
    return [*scrape().samples, *system.samples]


def as_series(sample):
    """As if the same happened every minute."""
    labels = ",".join(f'{name}="{value}"' for name, value in sample.labels.items())
    return {"series": f"{sample.name}{{{labels}}}", "values": f"0+{sample.value}x10"}


def questions():
    """Each selector, each with the labels that are grouped by, and each panel's whole query."""
    panels = [t["expr"].replace("$route", ".*").replace("$__rate_interval", "5m") for t in TARGETS]
    yield from panels
    for query in [*panels, *(rule["expr"] for rule in RULES)]:
        yield from SELECTOR.findall(query)
        for labels, name in re.findall(r"by \((.*?)\) [(\w]*?(orchestrator_\w+)", query):
            yield name + "{" + ",".join(f'{label}!=""' for label in labels.split(", ")) + "}"
    for name, label in re.findall(r"label_values\((\w+), (\w+)\)", DASHBOARD):
        yield f'{name}{{{label}!=""}}'


def test_every_query_finds_series_that_the_product_gives(sandbox, served, cli, tmp_path):
    samples = [s for s in real_samples(sandbox, served, cli) if s.name.startswith("orchestrator_")]
    found = [{"labels": "{}", "value": 1}]
    case = {
        "interval": "1m",
        "input_series": list(map(as_series, samples)),
        "promql_expr_test": [
            {"expr": f"count({query}) > bool 0", "eval_time": "10m", "exp_samples": found}
            for query in questions()
        ],
    }
    (tmp_path / "cases.yaml").write_text(yaml.safe_dump({"tests": [case]}))
    run("promtool", "test", "rules", tmp_path / "cases.yaml")


def test_legends_and_summaries_name_only_labels_that_their_queries_keep():
    texts = [(t["expr"], t.get("legendFormat", "")) for t in TARGETS]
    texts += [(rule["expr"], rule["annotations"]["summary"]) for rule in RULES]
    for query, text in texts:
        grouping = re.search(r"by \((.*?)\)", query)
        kept = grouping[1].split(", ") if grouping else ["instance"]
        assert set(re.findall(r"(\w+) ?}}", text)) <= set(kept), query
