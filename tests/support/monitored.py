"""Reads metrics, and runs the command with packages missing."""

import json
import sys

from prometheus_client.parser import text_string_to_metric_families

from tests.support import processes


class Scrape:
    def __init__(self, response):
        self.text = response.raise_for_status().text
        families = text_string_to_metric_families(self.text)
        self.samples = [sample for family in families for sample in family.samples]

    def __call__(self, name, **labels):
        """The sum of the series that have those labels. None if there is none."""
        values = [
            sample.value
            for sample in self.samples
            if sample.name == f"orchestrator_{name}" and labels.items() <= sample.labels.items()
        ]
        return sum(values) if values else None


def url_of(process, event):
    process.wait_for(event)
    return next(json.loads(line)["url"] for line in process.lines if event in line)


def before_the_command(monkeypatch, code):
    script = f"{code}\nfrom orchestrator.cli.main import main\nmain()"
    monkeypatch.setattr(processes, "COMMAND", [sys.executable, "-c", script])


def without_packages(monkeypatch, *names):
    before_the_command(monkeypatch, f"import sys; sys.modules.update(dict.fromkeys({names}))")
