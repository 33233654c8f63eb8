"""An attempt that runs on a peer. The peer keeps the job, and its result, until it is released."""

from collections.abc import Awaitable

from orchestrator.db.peers import Assignment
from orchestrator.domain.failure import Failure
from orchestrator.domain.lease import Lease, Settlement, Work
from orchestrator.providers.call import Answer
from orchestrator.providers.provider import Provider
from orchestrator.worker.patience import log
from orchestrator.worker.peers import Peers, Seat
from orchestrator.worker.run import LeaseLost, LeftRunning, Requests, Run
from orchestrator.worker.services import Services


class PeerRun(Run):
    def __init__(
        self, lease: Lease, provider: Provider, services: Services, peers: Peers, seat: Seat
    ) -> None:
        self._peers = peers
        self._peer, self._task = seat
        self._is_left = False
        super().__init__(lease, provider.for_task(self._task), services)
        self._began = self._task.began

    async def run(self, batch: Requests) -> None:
        try:
            await super().run(batch)
        finally:
            self._task.drop()
        # Only once the database has its ending. Until then, another server may yet need the result.
        if not self._is_left:
            self._peer.release(self._task.id)

    def stop(self) -> None:
        self.interrupt()

    async def _load(self, batch: Requests) -> Work:
        work = await super()._load(batch)
        lease, peer, task = self.lease, self._peer, self._task
        assignment = Assignment(
            lease.id,
            lease.token,
            lease.attempt,
            peer.identity,
            peer.connection,
            peer.label,
            task.id,
        )
        if not await self._services.writes.assignments.write(assignment):
            raise LeaseLost
        return work

    async def _after_interrupt(self) -> Answer:
        if self._task.is_held and not self._lost:
            self._is_left = True
            raise LeftRunning
        return await super()._after_interrupt()

    def _failed(self, failure: Failure) -> Settlement:
        if self._task.is_held and not self._task.is_cut_off and failure.code != "internal":
            was_benched, conduct = self._peer.conduct.is_benched, self._peer.conduct
            conduct.failed(failure.code, others_do_well=self._peers.others_do_well(self._peer))
            if conduct.is_benched and not was_benched:
                log.warning(
                    "benched a peer", extra={"peer": self._peer.label, "code": failure.code}
                )
        failure.isolated = True
        return super()._failed(failure)

    def _settle(self, settlement: Settlement) -> Awaitable[bool]:
        # The peer's count of tokens and outputs is only its word.
        most = self.lease.reserved
        if most is not None and settlement.cost is not None and settlement.cost > most:
            settlement.cost, settlement.cost_status = most, "estimated"
        return super()._settle(settlement)

    async def _record(self, settlement: Settlement) -> Settlement:
        recorded = await super()._record(settlement)
        if recorded.status == "succeeded":
            self._peer.served += 1
            self._peer.conduct.succeeded()
        elif self._task.is_cut_off:  # And the lease was still here, so the peer did not come back.
            self._peer.conduct.bench("a lost connection")
        return recorded


class Unseated(Run):
    """Gives back a job whose peer left while it was being claimed."""

    async def _buy(self, batch: Requests) -> Answer:
        raise Failure("worker_lost", "no peer has room for it", isolated=True)
