"""A webhook's message, as Standard Webhooks lays it down."""

import hmac
from base64 import b64decode, b64encode
from collections.abc import Mapping, Sequence

from pydantic_core import to_json

from orchestrator.domain.errors import ConfigError
from orchestrator.domain.generation import Generation

PREFIX = "whsec_"
SHORTEST_KEY = 24


def read_keys(variable: str, environment: Mapping[str, str]) -> list[bytes]:
    """The key of each secret in that variable. An error never quotes one."""
    secrets = environment.get(variable, "").split()
    if not secrets:
        raise ConfigError(f"{variable} is not set, or is empty")
    return [_key(secret, variable) for secret in secrets]


def _key(secret: str, variable: str) -> bytes:
    if not secret.startswith(PREFIX):
        raise ConfigError(f"a secret in {variable} does not start with {PREFIX}")
    encoded = secret.removeprefix(PREFIX).rstrip("=")
    try:
        key = b64decode(encoded + "=" * (-len(encoded) % 4), validate=True)
    except ValueError:
        raise ConfigError(f"a secret in {variable} is not base64 after {PREFIX}") from None
    if len(key) < SHORTEST_KEY:
        raise ConfigError(
            f"a secret in {variable} is too short: it must encode at least {SHORTEST_KEY} bytes"
        )
    return key


def message(job: Generation, keys: Sequence[bytes], now: float) -> tuple[dict[str, str], bytes]:
    """The headers and the body of one try. A job ends once, so its id serves for the event."""
    body = b'{"type":"generation.%s","timestamp":%s,"data":%s}' % (
        job.status.encode(),
        to_json(job.finished_at),
        job.model_dump_json().encode(),
    )
    event_id, timestamp = f"msg_{job.id}", str(int(now))
    signed = f"{event_id}.{timestamp}.".encode() + body
    digests = (b64encode(hmac.digest(key, signed, "sha256")).decode() for key in keys)
    headers = {
        "content-type": "application/json",
        "webhook-id": event_id,
        "webhook-timestamp": timestamp,
        "webhook-signature": " ".join(f"v1,{digest}" for digest in digests),
    }
    return headers, body
