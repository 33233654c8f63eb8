"""Gives an OpenAI-style error its code: by the markers in its body, and only then by status."""

from typing import Any

from orchestrator.domain.failure import Code, Failure
from orchestrator.providers.http import GATEWAY_TIMEOUTS, Reply, code_for_status

_MARKERS: dict[Code, set[str]] = {
    "content_policy": {
        "moderation_blocked",
        "content_policy_violation",
        "content_filter",
        "contentFilter",
        "ResponsibleAIPolicyViolation",
        "refusal",
    },
    "rate_limited": {"in_flight_budget_exhausted"},
    "quota": {
        "insufficient_quota",
        "credit_balance_exhausted",
        "organization_usage_limit_exceeded",
        "billing_not_active",
        "billing_hard_limit_reached",
    },
    "unauthorized": {"invalid_api_key"},
    "model_not_found": {
        "model_not_found",
        "DeploymentNotFound",
        "no_endpoints",
        "model_deprecated",
    },
}


def failure_of(reply: Reply, body: Any) -> Failure:
    """`body` is the JSON that holds the error: the whole answer, or one choice of it."""
    if isinstance(body, list) and body:
        body = body[0]
    error = _at(body, "error") or body
    status = reply.status
    if reply.ok:  # OpenRouter has sent its 200 already, and puts the real status in the body.
        status = _at(error, "code") if isinstance(_at(error, "code"), int) else 502
    code = _marked_code(error) or code_for_status(status)
    said = _message(error) or reply.body.decode(errors="replace")
    if code == "rate_limited" and said.startswith("Request too large"):
        code = "invalid_request"  # It alone is over a minute's tokens, so no wait will help.
    if 300 <= status < 400:
        said = "redirects are not followed; correct the provider's base_url"
    return Failure(
        code,
        f"HTTP {status}: {said}" if said.strip() else f"HTTP {status}",
        billed="maybe" if reply.ok and code == "unavailable" else "no",
        lost=status in GATEWAY_TIMEOUTS,
        wait=reply.named_wait(),
    )


def _marked_code(error: Any) -> Code | None:
    markers = {
        str(_at(error, *path))
        for path in (
            ("code",),
            ("type",),
            ("innererror", "code"),
            ("inner_error", "code"),
            ("metadata", "error_type"),
            ("metadata", "reason"),
            ("availability", "code"),
        )
    }
    if _at(error, "metadata", "reasons") or _at(error, "metadata", "patterns"):
        return "content_policy"
    if any(marker.endswith("_spend_limit_exceeded") for marker in markers):
        return "quota"
    return next((code for code, known in _MARKERS.items() if markers & known), None)


def _message(error: Any) -> str | None:
    said = error if isinstance(error, str) else _at(error, "message") or _at(error, "detail")
    return str(said) if said else None


def _at(value: Any, *path: str) -> Any:
    for name in path:
        value = value.get(name) if isinstance(value, dict) else None
    return value
