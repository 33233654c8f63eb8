"""The HTTP service. It needs the extra `server`."""

from orchestrator.server.app import create_app

__all__ = ["create_app"]
