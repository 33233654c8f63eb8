"""Plays a worker one statement at a time, so that a test decides the order of everything."""

from datetime import timedelta
from uuid import uuid4

import psycopg

from orchestrator.db import fleet, leases
from orchestrator.db.pool import Pool
from orchestrator.domain.failure import Failure
from orchestrator.domain.lease import Settlement
from orchestrator.routing import selection
from orchestrator.routing.fleet import Advert
from orchestrator.routing.lane import Lane
from orchestrator.worker import outcome

PERIOD = timedelta(seconds=15)


class ByHand:
    def __init__(self, database_url):
        self._url = database_url
        self.pool = Pool(lambda: database_url)

    def offers(self, key="key"):
        lanes = self.claim_once(0, {}).lanes
        view, keys = self._fleet(key)
        return {
            lane: selection.offers(Lane.parse(lane), self._snapshot(lane), view, keys)
            for lane in lanes
        }

    def claim(self, slots=1, key="key", offers=None):
        taken = []
        while True:
            claimed = self.claim_once(
                slots - len(taken), self.offers(key) if offers is None else offers
            )
            taken += claimed.leases
            if len(taken) == slots or not claimed.again:
                return taken

    def end(self, lease, code=None, **more):
        """Succeed, or fail with that code. Says whether the lease still held."""
        if code is None:
            settlement = success(lease, **more)
        else:
            view, _ = self._fleet("key")
            error = Failure(code, "by hand", **more)
            settlement = outcome.failed(lease, error, self._snapshot(lease.lane), view)
            settlement.delay = 0
        return self.pool.run(leases.settle([settlement])) == []

    def play(self, *codes):
        """Claim one job for each code, and end it so."""
        for code in codes:
            [lease] = self.claim()
            self.end(lease, code)

    def rows_read(self, slots):
        """Claim, and count the rows that it read in each table."""
        request = leases.Claim("by-hand", str(uuid4()), PERIOD, slots, self.offers(), None, False)
        query = leases.claim(request)
        with psycopg.connect(self._url) as connection:
            [answer] = connection.execute(query.sql, query.params).fetchone()
            counts = "SELECT relname, seq_tup_read + idx_tup_fetch FROM pg_stat_xact_user_tables"
            return query.read([answer]).leases, dict(connection.execute(counts).fetchall())

    def claim_once(self, slots, offers, only_job=None):
        request = leases.Claim("by-hand", str(uuid4()), PERIOD, slots, offers, only_job, False)
        return self.pool.run(leases.claim(request))

    def _fleet(self, key):
        view = self.pool.run(fleet.read())
        keys = dict.fromkeys(view.providers, key)
        return view.model_copy(update={"adverts": [Advert(routes=None, keys=keys)]}), keys

    def _snapshot(self, lane):
        [snapshot] = self.pool.run(fleet.snapshots([Lane.parse(lane).snapshot_id])).values()
        return snapshot


def success(lease, **more):
    priced = {"cost": lease.reserved, "cost_status": "known"} if lease.reserved is not None else {}
    return Settlement(
        lease.id, lease.token, "succeeded", "yes", status="succeeded", **priced | more
    )
