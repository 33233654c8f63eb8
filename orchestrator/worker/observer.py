"""What metrics and traces are told of each attempt."""

from collections.abc import Callable
from typing import Protocol

from orchestrator.domain.lease import Lease, Settlement, Work
from orchestrator.routing.snapshot import Snapshot

# Given the outcome, and what was recorded. Where nothing was, the outcome is `cancelled`,
# `lease_lost`, `handed_back` or `abandoned`.
OnEnd = Callable[[str, Settlement | None], None]


class Observer(Protocol):
    def begin(self, lease: Lease, snapshot: Snapshot, work: Work | None) -> OnEnd:
        """Called in the attempt's own task. There is no `work` if it ended before that was read."""
