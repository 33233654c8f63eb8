"""Visits the dashboard: over plain HTTP, or in Chromium."""

import os
import re
import shutil
from contextlib import contextmanager

import httpx
import pytest
from playwright.sync_api import sync_playwright

PAGES = ["/", "/jobs", "/providers", "/workers", "/try"]
PAIR = """
[providers.first]
kind = "openai"
base_url = "{simulator}/first/v1"
daily_budget = 7
[providers.second]
kind = "openai"
base_url = "{simulator}/second/v1"

[routes.image]
kind = "image"
members = [
  { provider = "first", model = "m", cost = 0.01 },
  { provider = "second", model = "m", cost = 0.04, tier = 1 },
]
"""
QUIET = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--no-first-run",
]


class Visitor(httpx.Client):
    def __init__(self, service_url):
        super().__init__(base_url=f"{service_url}/dashboard", timeout=60)

    def log_in(self, key, **fields):
        return self.post("/login", data={"key": key, **fields})

    def page(self, path, **query):
        response = self.get(path, params=query)
        assert response.status_code == 200, response.text
        return response.text

    def field(self, name, path="/workers"):
        return re.search(rf'name="{name}" value="(\w+)"', self.page(path))[1]

    def submit(self, path, **fields):
        return self.post(path, data={"csrf": self.field("csrf"), **fields})

    def listed(self, **filters):
        return re.findall(r'id="job-([-\w]+)"', self.page("/jobs", **filters))


@contextmanager
def chromium():
    found = map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))
    if not (program := next(filter(None, found), None)):
        give_up = pytest.fail if os.environ.get("CI") else pytest.skip
        give_up("there is no chromium on the PATH; `make browser` installs it")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=QUIET)
