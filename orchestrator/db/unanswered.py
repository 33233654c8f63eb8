"""Requests in OpenAI's protocol, from their enqueue until their answer has gone out."""

from typing import NamedTuple

from orchestrator.db.query import Query, first, nothing


class Entry(NamedTuple):
    owner: str
    key: str
    holder: str


def await_answer(
    owner: str, given_key: str | None, digest: bytes, retries: int, holder: str
) -> Query[str]:
    """Gives the key for the request's job."""
    sql = (
        "SELECT orchestrator.await_answer(%(owner)s, %(key)s, %(digest)s, %(retries)s, %(holder)s)"
    )
    params = {"owner": owner, "key": given_key, "digest": digest, "retries": retries}
    return Query(sql, first, params | {"holder": holder}, prepare=True)


def answered(entry: Entry) -> Query[None]:
    sql = "SELECT orchestrator.answered(%(owner)s, %(key)s, %(holder)s)"
    return Query(sql, nothing, entry._asdict(), prepare=True)


def give_up_on(job_id: str | None, entry: Entry) -> Query[None]:
    sql = "SELECT orchestrator.give_up_on(%(id)s, %(owner)s, %(key)s, %(holder)s)"
    return Query(sql, nothing, entry._asdict() | {"id": job_id})


def make_last_attempt(job_id: str, attempt: int | None) -> Query[None]:
    sql = "SELECT orchestrator.make_last_attempt(%(id)s, %(attempt)s)"
    return Query(sql, nothing, {"id": job_id, "attempt": attempt}, prepare=True)
