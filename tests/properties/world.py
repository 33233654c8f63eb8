"""A database whose clock stands still until a test moves it, so that every run is the same."""

from math import ceil
from uuid import uuid4

import psycopg
from hypothesis import HealthCheck, Phase, settings
from hypothesis.stateful import run_state_machine_as_test

from orchestrator.db import leases
from orchestrator.routing.fleet import Advert
from orchestrator.worker import outcome
from tests.support.by_hand import PERIOD, ByHand, success

DAY = 86_400
# In seconds since 1970: just before a midnight, and after PostgreSQL was started.
START = 50_000 * DAY - 20

# The product's functions are unchanged, but find these before PostgreSQL's own. Each reading takes
# two microseconds, so that events keep their order within the second that a model counts.
_STILL_CLOCK = """
    CREATE SCHEMA still;
    CREATE SEQUENCE still.micros INCREMENT 2;
    CREATE FUNCTION still.clock_timestamp() RETURNS timestamptz LANGUAGE sql
    RETURN timestamptz 'epoch' + nextval('still.micros') * interval '1 us';
    CREATE FUNCTION still.now() RETURNS timestamptz LANGUAGE sql STABLE
    RETURN timestamptz 'epoch' + (SELECT last_value + 1 FROM still.micros) * interval '1 us';
    CREATE FUNCTION still.statement_timestamp() RETURNS timestamptz LANGUAGE sql STABLE
    RETURN still.now();
    CREATE FUNCTION still.random() RETURNS float8 LANGUAGE sql RETURN 0.5;
    DO $$
    DECLARE
        path text := ' SET search_path = still, pg_catalog, orchestrator, pg_temp';
        pinned regprocedure;
    BEGIN
        FOR pinned IN SELECT oid FROM pg_proc
                      WHERE pronamespace = 'orchestrator'::regnamespace AND proconfig IS NOT NULL
        LOOP
            EXECUTE 'ALTER FUNCTION ' || pinned || path;
        END LOOP;
        EXECUTE 'ALTER DATABASE ' || current_database() || path;
        EXECUTE 'ALTER DATABASE ' || current_database() || ' SET synchronous_commit = off';
    END $$"""
_TABLES = (
    *("generations", "calls", "queue", "leases", "lines", "depths", "turns", "circuits"),
    *("ledger", "unwanted", "hangups", "litter", "owner_limits"),
)


class World:
    def __init__(self, sandbox):
        self.client = sandbox.client
        self._url = sandbox.database_url
        self._hand = ByHand(self._url)
        self.run = self._hand.pool.run

    def __enter__(self):
        with psycopg.connect(self._url) as connection:
            connection.execute(_STILL_CLOCK)
        self.client._backend.pool.close()  # Its connections have the old search path.
        self._connection = psycopg.connect(self._url, autocommit=True)
        return self

    def __exit__(self, *error):
        self._connection.close()
        self._hand.pool.close()

    def explore(self, machine, *, share, steps):
        """`share` is of the profile's number of examples, since each is a whole history."""
        # Shrinking one takes minutes, so it is left to the long search.
        shrink = [] if settings.default.derandomize else [Phase.shrink]
        chosen = settings(
            phases=[Phase.generate, *shrink],
            max_examples=int(settings.default.max_examples * share),
            stateful_step_count=steps,
            suppress_health_check=[HealthCheck.too_slow],
            report_multiple_bugs=False,
        )
        run_state_machine_as_test(lambda: machine(self), settings=chosen)

    def rows(self, statement):
        return self._connection.execute(statement).fetchall()

    def start_afresh(self):
        self._connection.execute("".join(f"DELETE FROM {table};" for table in _TABLES))
        self.rows(f"SELECT setval('still.micros', {START * 10**6})")

    def pass_time(self, seconds):
        self.rows(f"SELECT setval('still.micros', nextval('still.micros') + {seconds * 10**6})")

    def everything(self):
        each = (f"ARRAY(SELECT t::text FROM {table} t ORDER BY 1)" for table in _TABLES)
        return dict(zip(_TABLES, *self.rows(f"SELECT {', '.join(each)}"), strict=True))

    def claim(self, slots, *, answer_is_lost=False):
        """As a worker does, until its slots are full or the database has no more for it."""
        taken, again = [], True
        while again and len(taken) < slots:
            offers = self._hand.offers()
            polls = Advert(routes=None, keys={"a": "key", "b": "key"})
            request = ("by-hand", str(uuid4()), PERIOD, slots - len(taken), offers, None)
            claimed = self.run(leases.claim(leases.Claim(*request, False, polls)))
            again = claimed.again or not offers.keys() >= set(claimed.lanes)
            if answer_is_lost:
                order = {lease.id: place for place, lease in enumerate(claimed.leases)}
                claimed = self.run(leases.claim(leases.Claim(*request, True, polls)))
                assert order.keys() <= {lease.id for lease in claimed.leases}
                claimed.leases.sort(key=lambda lease: order.get(lease.id, slots))
                again |= claimed.again
            taken += claimed.leases
        assert len(taken) <= slots
        return taken

    def settlement(self, lease, failure):
        """What a worker would write. No failure is a success."""
        if failure is None:
            return success(lease)
        fleet, _ = self._hand._fleet("key")
        settlement = outcome.failed(lease, failure, self._hand._snapshot(lease.lane), fleet)
        settlement.delay = ceil(settlement.delay)
        return settlement
