"""Any run of results, on real PostgreSQL, moves a breaker as `breaker_model` says that it does."""

from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from orchestrator.db import leases
from tests.properties.breaker_model import OUTAGES, Breaker
from tests.properties.endings import ENDINGS, SUCCESS, failures
from tests.properties.world import START
from tests.support.samples import enqueue, routes

MOSTLY_OUTAGES = st.one_of(failures(*OUTAGES), SUCCESS, failures("unavailable"))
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

    @rule(slots=st.integers(1, 8))
    def call(self, slots):
        model = self.model
        enqueue(self.world.client, slots)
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

    @rule(endings=st.lists(MOSTLY_OUTAGES, min_size=4, max_size=20))
    def call_and_answer_many(self, endings):
        earlier = len(self.in_flight)
        self.call(len(endings))
        self.answer(endings[: len(self.in_flight) - earlier], newest=True)

    @rule(failure=ENDINGS | MOSTLY_OUTAGES, times=st.integers(1, 6))
    def call_as_soon_as_it_may(self, failure, times):
        """A job that goes back to the queue is the oldest there, so it is called again."""
        for _ in range(times):
            probes = (circuit.probe_at or 0 for circuit in self.model.circuits)
            self.pass_time(max(self.now, self.model.paused_until, *probes) - self.now)
            self.call_and_answer_many([failure])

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
    world.explore(Breakers, share=0.125, steps=20)
