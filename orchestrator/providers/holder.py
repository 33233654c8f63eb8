"""What a purchase needs from whoever holds its attempt's lease."""

from dataclasses import dataclass
from typing import Protocol

from orchestrator.domain.failure import Failure
from orchestrator.domain.lease import RemoteJob
from orchestrator.providers.provider import Provider


class Holder(Protocol):
    @property
    def has_submitting_key(self) -> bool: ...

    def provider(self) -> Provider:
        """The provider, with today's key."""

    def save(self, part: int, job: RemoteJob) -> None:
        """Start writing down a remote job."""

    async def book_call(self) -> None:
        """Wait until the provider's limits allow a call beyond the one that was claimed."""

    async def still_holds(self) -> bool:
        """Ask the database. A worker that is cut off from it may have been replaced."""

    def before_poll(self) -> None:
        """A holder that is leaving may stop the purchase here."""

    def poll_failed(self, failure: Failure, *, may_pass_on: bool) -> None:
        """With `may_pass_on`, it may stop the purchase and leave the job to another worker."""


@dataclass
class NoLease:
    """For a purchase that no database knows of."""

    called: Provider
    has_submitting_key: bool = True

    def provider(self) -> Provider:
        return self.called

    def save(self, part: int, job: RemoteJob) -> None:
        pass

    async def book_call(self) -> None:
        pass

    async def still_holds(self) -> bool:
        return True

    def before_poll(self) -> None:
        pass

    def poll_failed(self, failure: Failure, *, may_pass_on: bool) -> None:
        pass
