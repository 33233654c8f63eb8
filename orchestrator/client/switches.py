"""What an operator can do to a provider without a routes file."""

from orchestrator.client.backend import Backend
from orchestrator.db import fleet
from orchestrator.domain.errors import ConfigError, NotFound, unknown_name
from orchestrator.routing.fleet import LiveProvider


def disable(backend: Backend, name: str) -> None:
    _find(backend, name)
    backend.run(fleet.set_disabled(name, True))


def enable(backend: Backend, name: str) -> None:
    provider = _find(backend, name)
    backend.run(fleet.set_disabled(name, False))
    if not provider.config["enabled"]:
        raise ConfigError(f"{name} has `enabled = false` in the routes file; change it, and apply")


def reset(backend: Backend, name: str) -> None:
    _find(backend, name)
    backend.run(fleet.reset_circuits(name))


def _find(backend: Backend, name: str) -> LiveProvider:
    providers = backend.run(fleet.read()).providers
    if name not in providers:
        raise NotFound(unknown_name("provider", str(name), providers))
    return providers[name]
