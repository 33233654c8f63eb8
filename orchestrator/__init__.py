"""Durable image and text generation jobs on PostgreSQL."""

from importlib import import_module
from typing import TYPE_CHECKING

from orchestrator.domain.errors import (
    BudgetExceeded,
    ConfigError,
    DatabaseError,
    InvalidRequest,
    KeyConflict,
    LimitReached,
    NotFound,
    OrchestratorError,
    QueueFull,
    Stalled,
    StorageError,
    WaitTimeout,
)

if TYPE_CHECKING:
    from orchestrator.client.asynchronous import AsyncClient
    from orchestrator.client.client import Client
    from orchestrator.domain.access import ApiKey
    from orchestrator.domain.accounts import Erased, Estimate, Limits, Retried, Usage
    from orchestrator.domain.event import Event
    from orchestrator.domain.generation import Attempt, Generation, Output
    from orchestrator.domain.request import JobRequest
    from orchestrator.providers.local.model import LocalModel, ModelRequest
    from orchestrator.worker.worker import Worker

__all__ = [
    "ApiKey",
    "AsyncClient",
    "Attempt",
    "BudgetExceeded",
    "Client",
    "ConfigError",
    "DatabaseError",
    "Erased",
    "Estimate",
    "Event",
    "Generation",
    "InvalidRequest",
    "JobRequest",
    "KeyConflict",
    "LimitReached",
    "Limits",
    "LocalModel",
    "ModelRequest",
    "NotFound",
    "OrchestratorError",
    "Output",
    "QueueFull",
    "Retried",
    "Stalled",
    "StorageError",
    "Usage",
    "WaitTimeout",
    "Worker",
]

# Loaded on first use, so that a web backend never pays for the worker's imports.
_LAZY = {
    "ApiKey": "domain.access",
    "AsyncClient": "client.asynchronous",
    "Attempt": "domain.generation",
    "Client": "client.client",
    "Erased": "domain.accounts",
    "Estimate": "domain.accounts",
    "Event": "domain.event",
    "Generation": "domain.generation",
    "JobRequest": "domain.request",
    "Limits": "domain.accounts",
    "LocalModel": "providers.local.model",
    "ModelRequest": "providers.local.model",
    "Output": "domain.generation",
    "Retried": "domain.accounts",
    "Usage": "domain.accounts",
    "Worker": "worker.worker",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _LAZY:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_LAZY[name]}"), name)
