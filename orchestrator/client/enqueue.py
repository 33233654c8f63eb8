"""One enqueue of one or many requests: all of them, or none.

It is split around its one statement, so that the statement can run on any kind of connection.
The rules about routes and parameters are the database's; see migrations/sql.
"""

import json
import re
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any
from uuid import UUID

from orchestrator import tracing
from orchestrator.client.backend import Backend
from orchestrator.db import erasure, jobs
from orchestrator.db.query import Query
from orchestrator.domain.accounts import Estimate
from orchestrator.domain.errors import (
    BudgetExceeded,
    DatabaseError,
    InvalidRequest,
    KeyConflict,
    QueueFull,
    Refused,
    StorageError,
    unknown_name,
)
from orchestrator.domain.generation import Generation, ImageInfo
from orchestrator.domain.ids import checked_owner
from orchestrator.domain.request import (
    DEFAULT_OWNER,
    MAX_BATCH_BYTES,
    MAX_BATCH_JOBS,
    MAX_JSON_BYTES,
    MAX_JSON_DEPTH,
    MAX_PROMPT_LENGTH,
    PORTABLE_PARAMS,
    JobRequest,
)
from orchestrator.domain.times import checked_moment

if TYPE_CHECKING:
    from orchestrator.client.inputs import Inputs

_FIELDS = frozenset(JobRequest.__annotations__)
_MAX_PROBLEMS = 100
_REFUSALS = {
    "invalid_request": InvalidRequest,
    "key_conflict": KeyConflict,
    "queue_full": QueueFull,
    "over_budget": BudgetExceeded,
}
_NUL = re.compile(r"(?<!\\)(\\\\)*\\u0000")
_encode = json.JSONEncoder(ensure_ascii=False, allow_nan=False, separators=(",", ":")).encode


class Enqueue:
    def __init__(
        self, backend: Backend, requests: Iterable[Mapping[str, Any]], *, dry_run: bool = False
    ) -> None:
        """Check every request and, unless it is a dry run, copy the inputs into the store."""
        self.repeats = 0  # How many requests found a job that already had their key.
        self._backend = backend
        self._dry_run = dry_run
        self._rows: list[dict[str, Any]] = []
        self._encoded: list[str] = []
        self._inputs: dict[int, Inputs] = {}
        self._seen: dict[Path, ImageInfo] = {}
        self._uploads: list[str] = []
        self._traceparent = tracing.current_traceparent()
        backend.verify()
        self._read(requests)
        if self._inputs and not dry_run:
            self._upload_inputs()

    def query(self, *, dry_run: bool = False) -> Query[Any]:
        return jobs.enqueue_many(self._as_json(), dry_run=dry_run or self._dry_run)

    def send(self) -> list[Generation]:
        """On a connection of the client's own."""
        return self.finish(self._backend.run(self.query()))

    def estimate(self) -> Estimate:
        result = self._backend.run(jobs.estimate(self._as_json()))
        if "problems" in result:
            raise self._refusal(result["problems"])
        return Estimate.model_validate(result)

    def finish(self, result: Any) -> list[Generation]:
        """Turn the statement's answer into the jobs, or raise the refusal."""
        if "problems" in result:
            self._end_uploads(discard=self._inputs)
            raise self._refusal(result["problems"])
        self._end_uploads(discard=(index for index in self._inputs if result["jobs"][index][2]))
        created_at = datetime.fromisoformat(result["created_at"])
        self.repeats = sum(1 for _, _, original, _ in result["jobs"] if original)
        return [
            Generation.model_validate(original or _queued(row, job_id, route, created_at, start_at))
            for row, (job_id, route, original, start_at) in zip(
                self._rows, result["jobs"], strict=True
            )
        ]

    def _as_json(self) -> str:
        return f"[{','.join(self._encoded)}]"

    def _read(self, requests: Iterable[Mapping[str, Any]]) -> None:
        problems: list[dict[str, Any]] = []
        size = 0
        for index, request in enumerate(requests):
            try:
                row = self._row(index, request)
                encoded = _encoded(row)
            except InvalidRequest as problem:
                problems.append(
                    {"index": index, "code": "invalid_request", "message": str(problem)}
                )
                row, encoded = {}, "{}"
            self._rows.append(row)
            self._encoded.append(encoded)
            size += len(encoded) if encoded.isascii() else len(encoded.encode())
            if index >= MAX_BATCH_JOBS or size > MAX_BATCH_BYTES:
                raise InvalidRequest(
                    f"one enqueue takes at most {MAX_BATCH_JOBS:,} jobs and "
                    f"{MAX_BATCH_BYTES // 1_000_000} MB of text; split it"
                )
            if len(problems) >= _MAX_PROBLEMS:
                break
        if problems:
            # The database's objections to the other requests are worth hearing in the same go.
            others = self._backend.run(self.query(dry_run=True)).get("problems", [])
            raise self._refusal(others + problems)

    def _row(self, index: int, request: Mapping[str, Any]) -> dict[str, Any]:
        row = _plain_fields(request)
        for name in filter(row.get, MAX_JSON_BYTES):
            _check_size(name, row[name])
        if self._traceparent:
            row["traceparent"] = self._traceparent
        if request.get("inputs") or request.get("mask") is not None:
            from orchestrator.client.inputs import Inputs  # Loads libvips.

            inputs = Inputs(request.get("inputs") or [], request.get("mask"), self._seen)
            self._inputs[index] = inputs
            row["inputs"] = [info.model_dump() for info in inputs.infos]
            row["mask"] = inputs.mask_info and inputs.mask_info.model_dump()
        return row

    def _upload_inputs(self) -> None:
        # Inputs live under their job's id and must be there before it can be claimed. A dry run
        # gives the ids, and spares uploads for requests that are refused or repeated.
        planned = self._backend.run(self.query(dry_run=True))
        if "problems" in planned:
            raise self._refusal(planned["problems"])
        store = self._backend.store
        new_ids = {
            index: job_id
            for index, (job_id, _, original, _) in enumerate(planned["jobs"])
            if not original
        }
        for index, job_id in new_ids.items():
            self._encoded[index] = _encode(self._rows[index] | {"id": job_id})
        owners = {new_ids[i]: self._rows[i]["owner"] for i in self._inputs if i in new_ids}
        self._backend.run(erasure.begin_uploads(owners))
        self._uploads = list(owners)

        def upload(index: int) -> None:
            self._inputs[index].upload(store, self._rows[index]["owner"], new_ids[index])

        try:
            with ThreadPoolExecutor(8) as threads:
                list(threads.map(upload, (i for i in self._inputs if i in new_ids)))
        except BaseException:
            self._end_uploads(discard=self._inputs)
            raise

    def _end_uploads(self, discard: Iterable[int]) -> None:
        """Upkeep deletes whatever this fails to, and the inputs of jobs that are rolled back."""
        if not self._uploads:
            return
        with suppress(StorageError):
            for index in discard:
                for key in self._inputs[index].uploaded:
                    self._backend.store.delete(key)
        with suppress(DatabaseError):
            self._backend.run(erasure.end_uploads(self._uploads))

    def _refusal(self, problems: list[dict[str, Any]]) -> Refused:
        by_index = sorted({problem["index"]: problem for problem in problems}.items())
        index, first = by_index[0]
        message = (
            first["message"] if len(self._rows) == 1 else f"request {index}: {first['message']}"
        )
        reasons = {index: problem["message"] for index, problem in by_index}
        return _REFUSALS[first["code"]](message, reasons)


def _plain_fields(request: Mapping[str, Any]) -> dict[str, Any]:
    if not isinstance(request, Mapping):
        raise InvalidRequest("a request must be a dict with a prompt")
    for name in request.keys() - _FIELDS:
        raise InvalidRequest(unknown_name("option", str(name), _FIELDS))
    row: dict[str, Any] = {"owner": checked_owner(request.get("owner", DEFAULT_OWNER))}
    for name in ("prompt", "route", "key", "priority"):
        if (value := request.get(name)) is not None:
            row[name] = _text(name, value)
    if (start := request.get("start_at")) is not None:
        moment = checked_moment("start_at", start)
        if isinstance(moment, datetime):
            row["start_at"] = moment.isoformat()
        else:
            row["start_in"] = max(moment.total_seconds(), 0)  # By the database's clock.
    for name in ("params", "metadata"):
        value = request.get(name) or {}
        if not isinstance(value, Mapping):
            raise InvalidRequest(f"{name} must be a dict")
        row[name] = {str(key): item for key, item in value.items()}
    params = row["params"] | {k: request[k] for k in PORTABLE_PARAMS if request.get(k) is not None}
    if params.get("history") in ([], ()):  # A chat's first turn suits members that take no history.
        del params["history"]
    row["params"] = {name: value for name, value in params.items() if value is not None}
    return row


def _check_size(name: str, document: dict[str, Any]) -> None:
    """It stops at the limit, where encoding would not. It counts low, and the database exactly."""
    size = 0
    level: list[Any] = [document]
    for _ in range(MAX_JSON_DEPTH + 1):
        below: list[Any] = []
        for value in level:
            size += len(value) if isinstance(value, (str, dict, list, tuple)) else 0
            if size > MAX_JSON_BYTES[name]:
                raise InvalidRequest(f"{name} is larger than {MAX_JSON_BYTES[name]} bytes")
            if isinstance(value, (dict, list, tuple)):
                below += [*value, *value.values()] if isinstance(value, dict) else value
        if not (level := below):
            return
    raise InvalidRequest(f"{name} is nested deeper than {MAX_JSON_DEPTH} levels")


def _text(name: str, value: object) -> str:
    if isinstance(value, str) or (name == "key" and type(value) in (int, UUID)):
        return str(value)[: MAX_PROMPT_LENGTH + 1]  # Enough for the database to refuse.
    raise InvalidRequest(f"{name} must be text, not {type(value).__name__}")


def _encoded(row: dict[str, Any]) -> str:
    """Refuse here what PostgreSQL would raise on, aborting the caller's transaction."""
    try:
        text = _encode(row)
        text.encode()
    except UnicodeEncodeError:
        raise InvalidRequest("the request holds text that is not valid Unicode") from None
    except (TypeError, ValueError) as error:
        raise InvalidRequest(f"params and metadata must be plain JSON: {error}") from None
    if "\\u0000" in text and _NUL.search(text):
        raise InvalidRequest("the request holds a NUL character, which cannot be stored")
    return text


def _queued(
    row: dict[str, Any], job_id: str, route: str, created_at: datetime, start_at: str | None
) -> dict[str, Any]:
    blank: dict[str, Any] = {"inputs": [], "warnings": [], "attempts": [], "outputs": []}
    given = {"id": job_id, "route": route, "created_at": created_at, "start_at": start_at}
    return blank | row | given | {"status": "queued"}
