"""Erasing jobs, and the records by which their objects are deleted."""

from collections.abc import Mapping, Sequence

from orchestrator.db.jobs import id_array
from orchestrator.db.query import Query, all_of, first, first_json, nothing
from orchestrator.domain.generation import Record
from orchestrator.domain.lease import Litter

BATCH = 500
# Has the usage of all erased accounts.
ERASED_OWNER = "(erased)"


class Due(Record):
    folders: list[Litter]
    more: bool
    restored: bool


def erase_job(job_id: str) -> Query[int]:
    return Query("SELECT orchestrator.erase_jobs(ARRAY[%(id)s::uuid])", first, {"id": job_id})


def erase_some_of(owner: str) -> Query[int | None]:
    """Gives how many finished jobs it erased, or None once there are no more."""
    return Query("SELECT orchestrator.erase_owner(%(owner)s)::text", first_json, {"owner": owner})


def erase_account(owner: str) -> Query[None]:
    sql = "SELECT orchestrator.erase_account(%(owner)s, %(heir)s)"
    return Query(sql, nothing, {"owner": owner, "heir": ERASED_OWNER})


def erase_expired() -> Query[int]:
    return Query("SELECT orchestrator.erase_expired()", first)


def begin_uploads(owners: Mapping[str, str]) -> Query[None]:
    """`owners` is by the id of the job whose inputs are about to be stored."""
    sql = "SELECT orchestrator.begin_uploads(%(ids)s, %(owners)s)"
    return Query(sql, nothing, {"ids": id_array(owners), "owners": list(owners.values())})


def end_uploads(ids: Sequence[str]) -> Query[None]:
    """Their enqueue has been made or given up, so upkeep need not wait a day to look at them."""
    sql = """UPDATE orchestrator.uploads SET due_at = now() WHERE generation_id IN (
                 SELECT generation_id FROM orchestrator.uploads
                 WHERE generation_id = ANY (%(ids)s::uuid[]) FOR UPDATE SKIP LOCKED)"""
    return Query(sql, nothing, {"ids": id_array(ids)})


def take_due() -> Query[Due]:
    sql = f"SELECT orchestrator.take_litter({BATCH})::text"
    return Query(sql, lambda rows: Due.model_validate_json(rows[0]))


def litter_of(job_id: str | None, owner: str | None, after: Litter | None) -> Query[list[Litter]]:
    """A page of a job's or an owner's folders, whether they are due or not."""
    where = all_of(
        {
            "generation_id >= (SELECT orchestrator.first_own_job())": True,
            "generation_id = %(id)s": job_id,
            "owner = %(owner)s": owner,
            "(generation_id, part) > (%(last_id)s::uuid, %(last_part)s)": after,
        }
    )
    sql = f"""SELECT json_build_object('job', generation_id, 'part', part, 'owner', owner)::text
              FROM orchestrator.litter WHERE {where}
              ORDER BY generation_id, part LIMIT {BATCH * 4}"""
    params = {
        "id": job_id,
        "owner": owner,
        "last_id": after and after.job,
        "last_part": after and after.part,
    }
    return Query(sql, lambda rows: list(map(Litter.model_validate_json, rows)), params)


def swept(folders: Sequence[Litter]) -> Query[None]:
    params = {
        "ids": id_array([folder.job for folder in folders]),
        "parts": [folder.part for folder in folders],
    }
    return Query("SELECT orchestrator.litter_swept(%(ids)s, %(parts)s)", nothing, params)
