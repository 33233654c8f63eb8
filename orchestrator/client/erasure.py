"""`erase`: first the rows, which records their folders, and then the objects in those."""

from orchestrator.client import bulk
from orchestrator.client.backend import Backend
from orchestrator.db import erasure, jobs
from orchestrator.db.selected import Filter
from orchestrator.domain.accounts import Erased
from orchestrator.domain.errors import StorageError
from orchestrator.domain.ids import not_found
from orchestrator.storage import keys


def erase_job(backend: Backend, job_id: str, owner: str | None) -> Erased:
    found = backend.run(jobs.cancel(job_id, owner))
    # An erase that the store cut short has left its folders on record.
    if not found and not backend.run(erasure.litter_of(job_id, owner, None)):
        raise not_found(job_id)
    erased = backend.run(erasure.erase_job(job_id)) if found else 0
    return Erased(jobs=erased, objects=_sweep(backend, job_id, owner))


def erase_owner(backend: Backend, owner: str) -> Erased:
    bulk.cancel(backend, Filter(None, owner, None, None), dry_run=False)
    erased = 0
    while (count := backend.run(erasure.erase_some_of(owner))) is not None:
        erased += count
    return Erased(jobs=erased, objects=_sweep(backend, None, owner))


def _sweep(backend: Backend, job_id: str | None, owner: str | None) -> int:
    deleted, last = 0, None
    while page := backend.run(erasure.litter_of(job_id, owner, last)):
        try:
            deleted += backend.store.delete_folders(map(keys.folder_of, page))
        except StorageError as error:
            raise StorageError(
                f"the database holds nothing more, but objects are left: {error}; "
                "workers go on trying, or run the erase again"
            ) from error
        backend.run(erasure.swept(page))
        last = page[-1]
    return deleted
