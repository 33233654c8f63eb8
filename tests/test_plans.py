"""A connection keeps the plans that it made for empty tables. They must suit full ones."""

from datetime import timedelta
from uuid import uuid4

import psycopg
import pytest

from orchestrator.db import accounts, erasure, jobs, leases, upkeep, webhooks
from orchestrator.db.query import Query, dump, first
from tests.support.by_hand import PERIOD, success
from tests.support.samples import owner_entry, routes

LARGE = ("generations", "calls", "queue", "lines", "ledger", "owner_limits", "deliveries")
# Rows and pages, since an index that is read from end to end may give no row.
READ = """
    SELECT sum(pg_stat_get_xact_tuples_returned(c.oid) + pg_stat_get_xact_blocks_fetched(c.oid))
    FROM pg_class c LEFT JOIN pg_index i ON i.indexrelid = c.oid
    WHERE coalesce(i.indrelid, c.oid) = ANY (%s::regclass[])"""


class Session:
    def __init__(self, connection, offers):
        self.read = {}
        self._connection = connection
        self._offers = offers

    def run(self, name, query):
        tables = [[f"orchestrator.{table}" for table in LARGE]]
        with self._connection.transaction():
            [before] = self._connection.execute(READ, tables).fetchone()
            rows = self._connection.execute(query.sql, query.params).fetchall()
            self.read[name] = self._connection.execute(READ, tables).fetchone()[0] - before
        return query.read([row[0] for row in rows])

    def claim(self, name, only_job=None):
        claim = leases.Claim("w", str(uuid4()), PERIOD, 1, self._offers, only_job, False)
        return self.run(name, leases.claim(claim)).leases

    def deliver(self):
        entry = self.run("webhooks", webhooks.entries())["app"]

        def exchange(name, results, token, most):
            return self.run(name, webhooks.exchange("app", entry, results, token, most)).jobs

        token = str(uuid4())
        one, other = exchange("take deliveries", [], token, 2)
        down = [webhooks.Result(one, token, "failed", "refused", unreachable=True)]
        self._connection.execute("UPDATE orchestrator.webhooks SET failures = 9")
        assert exchange("go down", down, token, 2) == []
        self._connection.execute("UPDATE orchestrator.webhooks SET probe_at = now()")
        [probe] = exchange("probe", [], token, 2)
        self.run("tidy deliveries", webhooks.tidy())
        done = [webhooks.Result(job, token, "delivered") for job in (other, probe)]
        exchange("recover", done, token, 0)

    def live_a_little(self):
        owner = str(uuid4())
        self.run("set limits", accounts.set_limits(owner, {"max_queued": 5}))
        requests = dump([{"prompt": "x", "owner": owner, "key": key} for key in "abc"])
        enqueued = self.run("enqueue", jobs.enqueue_many(requests))
        *_, second, third = (job[0] for job in enqueued["jobs"])
        [lease] = self.claim("claim")
        assert self.claim("claim at the cap") == []
        self.run("place", jobs.place(second))
        self.run("settle", leases.settle([success(lease)]))
        assert self.claim("claim one job", second)
        self.run("cancel running", jobs.cancel(second, None))
        self.run("cancel queued", jobs.cancel(third, None))
        assert self.claim("claim with nothing left") == []
        self.deliver()
        self.run("limits", accounts.limits(owner))
        self.run("lanes", upkeep.queued_lanes())
        self.run("depth", Query("SELECT queued FROM orchestrator.queue_depth", first))
        self.run("retention", erasure.erase_expired())
        self.run("erase a job", erasure.erase_job(third))
        assert self.run("erase an owner", erasure.erase_some_of(owner)) == 2


@pytest.mark.parametrize("statistics", ["none", "of empty tables"])
def test_no_statement_reads_more_as_the_tables_grow(sandbox, client, by_hand, sql, statistics):
    limits = owner_entry(max_running=1, daily_budget=9)
    limits += "[webhooks.app]\nurl = '{simulator}/hook'\nsecret_env = 'HOOK_SECRET'"
    sandbox.apply(routes("a, cost = 1", route="retention = '9d'\nmax_queued = 99999", extra=limits))
    for table in LARGE:
        sql(f"ALTER TABLE orchestrator.{table} SET (autovacuum_enabled = off)")
    job = client.enqueue("x")
    offers = by_hand.offers()
    client.erase(job.id)
    if statistics != "none":
        sql("VACUUM ANALYZE")
    with psycopg.connect(sandbox.database_url, autocommit=True) as connection:
        session = Session(connection, offers)
        session.live_a_little()
        small = dict(session.read)

        owners = [f"owner {n}" for n in range(2500)]
        sql(
            "SELECT orchestrator.set_limits(o, '{\"max_queued\": 99}') FROM unnest(%s::text[]) o",
            owners,
        )
        client.enqueue_many({"prompt": "x", "owner": owner} for owner in owners * 6)
        while claimed := by_hand.claim(128):
            by_hand.pool.run(leases.settle([success(lease) for lease in claimed]))
        client.enqueue_many(
            {"prompt": "x", "owner": o, "start_at": timedelta(1)} for o in owners * 6
        )
        assert by_hand.claim() == []
        session.live_a_little()  # The first to pass a dead row pays for it.
        session.live_a_little()
    # Each index has grown by a level, and holds pages of dead entries.
    grown = {
        name: (small[name], n) for name, n in session.read.items() if n > 2 * small[name] + 100
    }
    assert grown == {}
