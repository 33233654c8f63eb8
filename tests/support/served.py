"""The HTTP service on a real port, and clients for it."""

import asyncio
from contextlib import ExitStack

import httpx

from orchestrator import AsyncClient
from orchestrator.server import create_app
from orchestrator.server.serving import Service


class Served:
    def __init__(self, sandbox, wrap=lambda app: app, prefix=""):
        self.sandbox = sandbox
        self._wrap, self._prefix = wrap, prefix
        self._stack = ExitStack()

    def __enter__(self):
        client = AsyncClient(self.sandbox.database_url, self.sandbox.storage_url)
        self._stack.callback(lambda: asyncio.run(client.close()))
        service = Service(self._wrap(create_app(client)))
        self.url = self._stack.enter_context(service.in_background()) + self._prefix
        return self

    def __exit__(self, *error):
        self._stack.close()

    def key(self, owner=None):
        """An admin's, unless an owner is named."""
        whose = {"owner": owner} if owner else {"admin": True}
        return self.sandbox.client.create_key(**whose).secret

    def http(self, owner=None):
        headers = {"authorization": f"Bearer {self.key(owner)}"}
        return self._stack.enter_context(
            httpx.Client(base_url=self.url, headers=headers, timeout=60)
        )
