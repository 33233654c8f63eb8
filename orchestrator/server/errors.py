"""Every error has one shape. It is OpenAI's, so that their clients can read it too."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from orchestrator.db.connection import DataRefused
from orchestrator.domain import errors
from orchestrator.domain.generation import Record

log = logging.getLogger("orchestrator.server")

# OpenAI's clients would otherwise repeat any 409, 429 or 5xx.
FINAL = {"x-should-retry": "false"}
_CALLERS: Sequence[tuple[type[Exception], int, str, Mapping[str, str]]] = (
    (errors.KeyConflict, 409, "key_conflict", FINAL),
    (errors.InvalidRequest, 400, "invalid_request", {}),
    (DataRefused, 400, "invalid_request", {}),
    (errors.NotFound, 404, "not_found", {}),
    (errors.QueueFull, 429, "queue_full", {"retry-after": "5"}),
)
_HTTP_CODES = {404: "not_found", 405: "method_not_allowed"}
_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


class ErrorDetail(Record):
    code: str
    message: str
    type: str
    param: str | None


class ErrorBody(Record):
    error: ErrorDetail


DOCUMENTED: dict[int | str, dict[str, Any]] = {
    "4XX": {"model": ErrorBody, "description": "The request was refused."},
    "5XX": {"model": ErrorBody, "description": "The job, or a service behind this one, failed."},
}


class HttpError(Exception):
    def __init__(
        self,
        status: int,
        code: str,
        message: str,
        *,
        param: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(message)
        kind = _TYPES.get(status, "invalid_request_error" if status < 500 else "server_error")
        self.status = status
        self.headers = headers
        self.body = ErrorBody(error=ErrorDetail(code=code, message=message, type=kind, param=param))

    def response(self) -> Response:
        return Response(self.body.model_dump_json(), self.status, self.headers, "application/json")


def invalid(param: str, why: str) -> HttpError:
    return HttpError(400, "invalid_request", f"{param} {why}", param=param)


def first_problem(problems: Sequence[Mapping[str, Any]]) -> HttpError:
    """From Pydantic's list. Its own text would quote the value, which may be very large."""
    param = ".".join(map(str, problems[0]["loc"]))[:200] or None
    message = problems[0]["msg"].removeprefix("Value error, ")
    return HttpError(400, "invalid_request", f"{param or 'the body'}: {message}", param=param)


def translated(error: Exception) -> HttpError:
    if isinstance(error, HttpError):
        return error
    if isinstance(error, RequestValidationError):
        return first_problem([each | {"loc": each["loc"][1:]} for each in error.errors()])
    if isinstance(error, HTTPException):
        code = _HTTP_CODES.get(error.status_code, "invalid_request")
        return HttpError(error.status_code, code, error.detail, headers=error.headers)
    if isinstance(error, ClientDisconnect):
        return HttpError(499, "disconnected", "the caller has gone")
    if isinstance(error, errors.BudgetExceeded):  # Its own words give the operator's prices.
        message = "what is left of today's budget does not cover the job; a day ends at 00:00 UTC"
        return HttpError(429, "over_budget", message, headers=FINAL)
    for kind, status, code, headers in _CALLERS:
        if isinstance(error, kind):
            return HttpError(status, code, str(error), headers=headers)
    if not isinstance(error, errors.OrchestratorError):
        return HttpError(500, "internal", "the service has a fault; its log says more")
    # The cause names hosts and buckets, so it is for the log alone.
    log.warning("a request failed", extra={"error": str(error)})
    part = "store" if isinstance(error, errors.StorageError) else "database"
    message = f"the service cannot use its {part}; its log says why"
    return HttpError(503, "unavailable", message, headers={"retry-after": "2"})


def install(app: FastAPI) -> None:
    async def answer(request: Request, error: Exception) -> Response:
        return translated(error).response()

    expected = (HttpError, RequestValidationError, HTTPException, ClientDisconnect)
    for kind in (*expected, errors.OrchestratorError, Exception):
        app.add_exception_handler(kind, answer)
