"""`erase`: first the rows, which records their folders, and then the objects in those."""

from orchestrator.client import bulk
from orchestrator.client.backend import Backend
from orchestrator.db import access, accounts, erasure, jobs, restore
from orchestrator.db.selected import Filter
from orchestrator.domain.accounts import Erased
from orchestrator.domain.errors import ConfigError, InvalidRequest, StorageError
from orchestrator.domain.ids import not_found
from orchestrator.domain.request import DEFAULT_OWNER
from orchestrator.storage import keys
from orchestrator.storage.store import Store


def erase_job(backend: Backend, job_id: str, owner: str | None) -> Erased:
    store = _store_to_erase_from(backend)
    found = backend.run(jobs.cancel(job_id, owner))
    # An erase that the store cut short has left its folders on record.
    if not found and not backend.run(erasure.litter_of(job_id, owner, None)):
        raise not_found(job_id)
    erased = backend.run(erasure.erase_job(job_id)) if found else 0
    return Erased(jobs=erased, objects=_sweep(backend, store, job_id, owner))


def erase_owner(backend: Backend, owner: str) -> Erased:
    store = _store_to_erase_from(backend)
    bulk.cancel(backend, Filter(None, owner, None, None), dry_run=False)
    erased = 0
    while (count := backend.run(erasure.erase_some_of(owner))) is not None:
        erased += count
    return Erased(jobs=erased, objects=_sweep(backend, store, None, owner))


def erase_account(backend: Backend, owner: str) -> Erased:
    """The keys go first, so that no job arrives meanwhile. It is safe to run again."""
    if owner == DEFAULT_OWNER:
        raise InvalidRequest("the owner 'default' is no account: its limits are every owner's")
    _store_to_erase_from(backend)
    for key in backend.run(access.listed(owner)):
        backend.run(access.revoke(key.id, owner))
    erased = erase_owner(backend, owner)
    no_limits = dict.fromkeys(("max_running", "max_queued", "daily_budget"))
    backend.run(accounts.set_limits(owner, no_limits))
    backend.run(erasure.erase_account(owner))
    return erased


def _store_to_erase_from(backend: Backend) -> Store:
    """Opened first: that takes long enough for a worker to delete, and count, the objects."""
    if backend.run(restore.is_restored()):
        raise ConfigError(f"nothing was erased: {restore.UNDECIDED}")
    return backend.store


def _sweep(backend: Backend, store: Store, job_id: str | None, owner: str | None) -> int:
    deleted, last = 0, None
    while page := backend.run(erasure.litter_of(job_id, owner, last)):
        try:
            deleted += store.delete_folders(map(keys.folder_of, page))
        except StorageError as error:
            raise StorageError(
                f"the database holds nothing more, but objects are left: {error}; "
                "workers go on trying, or run the erase again"
            ) from error
        backend.run(erasure.swept(page))
        last = page[-1]
    return deleted
