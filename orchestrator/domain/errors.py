"""The exceptions that callers see. Dependencies' errors are translated into these."""

from collections.abc import Iterable, Mapping
from difflib import get_close_matches


class OrchestratorError(Exception):
    """The base of every expected error. Its message is written for a person."""


class ConfigError(OrchestratorError):
    """The settings, the routes file or the schema version must be mended."""


class Refused(OrchestratorError):
    """Nothing was changed.

    For an enqueue, `problems` maps the index of each refused request to the reason.
    """

    def __init__(self, message: str, problems: Mapping[int, str] | None = None) -> None:
        super().__init__(message)
        self.problems = dict(problems or {})


class InvalidRequest(Refused):
    """The request must be mended."""


class KeyConflict(InvalidRequest):
    """The owner has already used this key for a different request."""


class LimitReached(Refused):
    """The request is sound, and may be taken later."""


class QueueFull(LimitReached):
    """The route or the owner is at its max_queued."""


class BudgetExceeded(LimitReached):
    """What is left of today's budgets pays for none of the job's members."""


class NotFound(OrchestratorError):
    """There is no such job, or it belongs to another owner."""


class WaitTimeout(OrchestratorError, TimeoutError):
    """The job did not finish in time. It goes on, and can be waited for again."""


class Stalled(OrchestratorError):
    """The jobs that are left wait on something that a person must mend."""


class DatabaseError(OrchestratorError):
    """PostgreSQL could not be reached, or refused a statement."""


class StorageError(OrchestratorError):
    """The object store could not be reached, or refused an operation."""


def unknown_name(what: str, name: str, valid: Iterable[str]) -> str:
    """Word the error for a name that is not valid, with its nearest valid spelling."""
    name, choices = name[:200], sorted(valid)
    nearest = get_close_matches(name.lower(), choices, n=1)
    if nearest:
        return f"unknown {what} {name!r}; did you mean {nearest[0]!r}?"
    return f"unknown {what} {name!r}; choose from: {', '.join(choices) or '(none)'}"
