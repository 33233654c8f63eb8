"""Setting up: migrating, following a restore, loading a routes file, and retrying a webhook."""

from pathlib import Path

import httpx

from orchestrator.client.backend import Backend
from orchestrator.db import fleet, restore, schema, webhooks
from orchestrator.domain.errors import ConfigError, NotFound, unknown_name
from orchestrator.routing import routes_file
from orchestrator.routing.changes import describe_changes

MAX_ROUTES_FILE_BYTES = 5_000_000


def migrate(backend: Backend) -> bool:
    """Bring the schema up to date. Says whether it was not already."""
    outdated = schema.revision(backend.pool) != schema.REVISION
    if outdated:
        schema.migrate(backend.settings.conninfo)
    schema.forget_unused_store(backend.pool)
    backend.verify()
    return outdated


def restore_state(backend: Backend) -> restore.State:
    """The store is not compared, since a restored database may be given another."""
    schema.check_revision(backend.pool)
    return backend.pool.run(restore.state())


def declare_restored(backend: Backend, role: restore.Role) -> restore.State:
    """Also records this process's store. Returns the state before."""
    before = restore_state(backend)
    store = backend.settings.store_as_recorded
    if role == before.role and store == before.storage_url:
        return before
    if before.role and before.has_workers:
        raise ConfigError(
            f"workers are running on this database, as the {before.role}; "
            "check ORCHESTRATOR_DATABASE_URL, or stop them first"
        )
    backend.pool.run(restore.become(role, store))
    return before


def read_routes(path: Path) -> routes_file.Config:
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(MAX_ROUTES_FILE_BYTES + 1)
        if len(text) > MAX_ROUTES_FILE_BYTES:
            raise ConfigError(f"it is larger than {MAX_ROUTES_FILE_BYTES // 1_000_000} MB")
        return parse_routes(text, path.parent)
    except OSError as error:
        raise ConfigError(f"{path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise ConfigError(f"{path}: it is not UTF-8 text; save it as UTF-8") from None
    except ConfigError as error:
        raise ConfigError(f"{path}: {error}") from None


def parse_routes(text: str, folder: Path) -> routes_file.Config:
    from orchestrator.providers.kinds import KINDS  # Loads aiohttp.

    config = routes_file.parse(text, KINDS, folder)
    # Workers run from any folder. `~` is left for each of them to expand.
    for name, entry in config.providers.items():
        if entry.api_key_file and not entry.api_key_file.startswith("~"):
            key_file = str(folder.absolute() / entry.api_key_file)
            config.providers[name] = entry.model_copy(update={"api_key_file": key_file})
    for name, webhook in config.webhooks.items():
        try:
            httpx.URL(webhook.url)
        except httpx.InvalidURL as error:
            raise ConfigError(f"webhooks.{name}: url: {error}") from None
    return config


def apply(backend: Backend, config: routes_file.Config, *, dry_run: bool = False) -> list[str]:
    """Replace all that a routes file sets. Returns a line for each change or warning."""
    new = config.as_json()
    result = backend.run(fleet.apply_config(new, dry_run=dry_run))
    if result["problem"]:
        raise ConfigError(result["problem"])
    return describe_changes(result["old"], new) + [f"! {line}" for line in result["warnings"]]


def retry_webhook(backend: Backend, name: str) -> int:
    """Make its given-up and waiting deliveries due now. Says how many there are."""
    known = backend.run(webhooks.entries())
    count = backend.run(webhooks.retry(name)) if name in known else None
    if count is None:
        raise NotFound(unknown_name("webhook", name, known))
    return count
