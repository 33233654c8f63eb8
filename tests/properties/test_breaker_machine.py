"""Any run of results, on real PostgreSQL, moves a breaker as `breaker_model` says that it does."""

from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from orchestrator.db import leases
from tests.properties.breaker_model import OUTAGES, Breaker
from tests.properties.endings import ENDINGS, SUCCESS, failures
from tests.properties.world import START
from tests.support.samples import enqueue, routes

MOSTLY_OUTAGES = st.one_of(failures(*OUTAGES), SUCCESS, failures("unavailable"))
MANY = st.lists(MOSTLY_OUTAGES, min_size=5, max_size=20)
_CIRCUITS = """
    SELECT floor(extract(epoch FROM probe_at)), coalesce(floor(extract(epoch FROM paused_until)), 0)
    FROM circuits ORDER BY key_id"""

with_calls = precondition(lambda self: self.in_flight)


class Breakers(RuleBasedStateMachine):
    def __init__(self, world):
        super().__init__()
        world.start_afresh()
        self.world = world
        self.model, self.now = Breaker(), START
        self.in_flight = []

    @initialize(slow=st.integers(1, 4), endings=MANY)
    def begin(self, slow, endings):
        self.call(slow, patient=False)
        self.call_and_answer_many(endings)

    @rule(slots=st.integers(1, 8), patient=st.booleans())
    def call(self, slots, patient):
        model = self.model
        if patient:
            probes = (circuit.probe_at or 0 for circuit in model.circuits)
            self.pass_time(max(self.now, model.paused_until, *probes) - self.now)
        [(waiting,)] = self.world.rows("SELECT count(*) FROM queue WHERE parked_until IS NULL")
        enqueue(self.world.client, slots - waiting)
        taken = self.world.claim(slots)
        assert len(taken) == (0 if not model.admits(self.now) else 1 if model.is_open else slots)
        for lease in taken:
            call = model.begin(lease.id, self.now)
            assert lease.probe == call.is_probe
            self.in_flight.append((lease, call))

    @with_calls
    @rule(endings=st.lists(ENDINGS | MOSTLY_OUTAGES, min_size=1, max_size=4), newest=st.booleans())
    def answer(self, endings, newest):
        """In one write."""
        batch = []
        for failure in endings[: len(self.in_flight)]:
            lease, call = self.in_flight.pop(-1 if newest else 0)
            batch.append(self.world.settlement(lease, failure))
            batch[-1].delay = 0
            self.model.end(call, failure, self.now)
        assert self.world.run(leases.settle(batch)) == []

    @rule(endings=MANY)
    def call_and_answer_many(self, endings, patient=False):
        earlier = len(self.in_flight)
        self.call(len(endings), patient)
        self.answer(endings[: len(self.in_flight) - earlier], newest=True)

    @rule(failure=MOSTLY_OUTAGES | ENDINGS, times=st.sampled_from([1, 2, 6]))
    def call_with_one_job(self, failure, times):
        for (job_id,) in self.world.rows("SELECT id FROM queue"):
            self.world.client.cancel(job_id)
        for _ in range(times):
            self.call_and_answer_many([failure], patient=True)

    @precondition(lambda self: self.model.is_open)
    @rule(late=st.lists(failures("unavailable", "quota"), min_size=1, max_size=2))
    def recover_before_old_calls_end(self, late):
        self.call_and_answer_many([None], patient=True)
        self.answer(late, newest=False)

    @with_calls
    @rule()
    def cancel(self):
        lease, call = self.in_flight.pop()
        self.world.client.cancel(lease.id)
        self.model.abandon(call)

    @rule(seconds=st.sampled_from([1, 4, 5, 10, 60]))
    def pass_time(self, seconds):
        self.world.pass_time(seconds)
        self.now += seconds

    @precondition(lambda self: self.model.is_open or self.model.pause)
    @rule()
    def reset(self):
        self.world.client.reset_provider("a")
        self.model.reset()

    @invariant()
    def it_is_open_and_paused_for_as_long_as_the_model(self):
        if rows := self.world.rows(_CIRCUITS):
            (outage, paused_until), (account, _) = rows
            assert [outage, account] == [circuit.probe_at for circuit in self.model.circuits]
            assert max(paused_until, self.now) == max(self.model.paused_until, self.now)


def test_any_run_of_results(sandbox, world):
    sandbox.apply(routes("a", route='max_failover = 100\ndeadline = "300d"'))
    world.explore(Breakers, share=0.15, steps=20)
