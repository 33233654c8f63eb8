"""Signs by the store's clock where this machine's is wrong. S3 refuses what is 15 minutes off."""

import time
from collections.abc import Callable
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from typing import Any, ParamSpec, TypeVar

from botocore import auth
from botocore.exceptions import ClientError

P = ParamSpec("P")
T = TypeVar("T")
# Seconds. Less than this may only be the time that an answer took.
TOLERANCE = 10
_SIGNER, _SKEW = "orchestrator-s3v4", "orchestrator_skew"
_USUAL_SIGNERS = ("s3v4", "s3v4-query", "v4", "v4-query")


class StoreClock:
    def __init__(self, client: Any) -> None:
        self._skew = 0.0
        client.meta.events.register("choose-signer.s3", self._choose_signer)

    def call(self, operation: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        """Where the date of a refusal shows that we signed with a wrong time, try once more."""
        used = self._skew
        try:
            return operation(*args, **kwargs)
        except ClientError as refusal:
            skew = _skew_of(refusal)
            if skew is None or abs(skew - used) <= TOLERANCE:
                raise
            self._skew = skew if abs(skew) > TOLERANCE else 0
        return operation(*args, **kwargs)

    def _choose_signer(self, signature_version: str, context: Any, **_: Any) -> str | None:
        context[_SKEW] = self._skew
        return _SIGNER if context[_SKEW] and signature_version in _USUAL_SIGNERS else None


def _skew_of(refusal: ClientError) -> float | None:
    try:
        date = refusal.response["ResponseMetadata"]["HTTPHeaders"]["date"]
        return parsedate_to_datetime(date).timestamp() - time.time()
    except (KeyError, ValueError):
        return None


class _Shifted:
    """botocore has no setting for the time. This is its first step after it reads the clock."""

    def _modify_request_before_signing(self, request: Any) -> None:
        moment = datetime.fromtimestamp(time.time() + request.context[_SKEW], UTC)
        request.context["timestamp"] = moment.strftime(auth.SIGV4_TIMESTAMP)
        super()._modify_request_before_signing(request)  # type: ignore[misc]


class _RequestSigner(_Shifted, auth.S3SigV4Auth):
    pass


class _LinkSigner(_Shifted, auth.S3SigV4QueryAuth):
    pass


auth.AUTH_TYPE_MAPS.update({_SIGNER: _RequestSigner, f"{_SIGNER}-query": _LinkSigner})
