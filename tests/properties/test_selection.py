"""Offers, failover and the draw, in any state of the fleet."""

import json
from collections import Counter
from math import sqrt

from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from orchestrator.domain.generation import Error
from orchestrator.domain.lease import Lease
from orchestrator.routing.failover import Requeue, next_step
from orchestrator.routing.fleet import Advert, Breaker, Fleet, LiveProvider
from orchestrator.routing.lane import Lane
from orchestrator.routing.selection import offers
from orchestrator.routing.snapshot import Member, Snapshot
from tests.properties.endings import ENDINGS

# Whether the fleet can call a member in this state, and what the worker that is asked may do.
STATES = {
    "well": (True, "call"),
    "paused": (True, "call"),
    "only another worker has a key": (True, None),
    "only our key is refused": (True, "probe"),
    "only the other's key is refused": (True, "call"),
    "open": (False, "probe"),
    "both keys are refused": (False, "probe"),
    "nobody has a key": (False, None),
    "disabled": (False, None),
    "removed": (False, None),
}
OPEN_CIRCUITS = {
    "open": ["*"],
    "only our key is refused": ["ours"],
    "only the other's key is refused": ["theirs"],
    "both keys are refused": ["ours", "theirs"],
}
# Each member's tier, mark and state.
MEMBERS = st.lists(
    st.tuples(st.integers(0, 2), st.sampled_from("nnt-$"), st.sampled_from(list(STATES))),
    min_size=1,
    max_size=6,
)


def scene(members, **route):
    states = {f"p{index}": state for index, (_, _, state) in enumerate(members)}
    listed = [
        Member.model_construct(provider=name, model="m", tier=tier, weight=1)
        for name, (tier, _, _) in zip(states, members, strict=True)
    ]
    config = {"kind": "openai", "api_key_env": "KEY"}
    providers = {
        name: LiveProvider(
            config=config | {"enabled": state != "disabled"}, revision=0, at_limit=False
        )
        for name, state in states.items()
        if state != "removed"
    }
    breakers = [
        breaker(p, key, 3, None) for p in states for key in OPEN_CIRCUITS.get(states[p], ())
    ]
    breakers += [breaker(p, "*", None, 3) for p in states if states[p] == "paused"]
    theirs = {name: "theirs" for name in providers if states[name] != "nobody has a key"}
    ours = {name: "ours" for name in theirs if states[name] != "only another worker has a key"}
    adverts = [Advert(routes=None, keys=keys) for keys in (ours, theirs)]
    return (
        Lane(1, "".join(mark for _, mark, _ in members)),
        Snapshot.model_construct(route="r", members=listed, **route),
        Fleet(routes={}, providers=providers, breakers=breakers, adverts=adverts),
        ours,
    )


def breaker(provider, key_id, probe_in, paused_for):
    error = Error(code="unavailable", message="it quotes a prompt")
    times = {"probe_in": probe_in, "paused_for": paused_for, "changed_ago": 1}
    return Breaker(provider=provider, model="m", key_id=key_id, error=error, **times)


@given(MEMBERS, st.sampled_from([None, 9]))
def test_a_member_is_offered_to_young_jobs_only_if_every_better_one_is_down(members, overflow):
    rank = {i: (mark == "t", tier) for i, (tier, mark, _) in enumerate(members) if mark in "nt"}
    expected = []
    for index in rank:
        is_behind = any(STATES[members[i][2]][0] and rank[i] < rank[index] for i in rank)
        if (action := STATES[members[index][2]][1]) and (overflow or not is_behind):
            expected.append((index, action == "probe", overflow if is_behind else 0))

    made = offers(*scene(members, overflow_after=overflow))

    chosen = [(c.member, offer.probe, offer.min_age) for offer in made for c in offer.choices]
    assert sorted(chosen) == expected
    order = [(rank[member], not probe) for member, probe, _ in chosen]
    assert order == sorted(order)
    assert all(len({rank[c.member] for c in offer.choices}) == 1 for offer in made)
    assert all(len(offer.choices) == 1 for offer in made if offer.probe)
    assert "prompt" not in repr(made)


@given(MEMBERS, st.booleans(), st.integers(0, 8), ENDINGS.filter(bool))
def test_a_job_that_goes_on_loses_only_a_member_that_refused_it(members, probe, spent, failure):
    members = [(members[0][0], "n", "open" if probe else "well"), *members[1:]]
    lane, snapshot, fleet, _ = scene(members, max_failover=8)
    lease = Lease.model_construct(lane=str(lane), member=0, provider="p", probe=probe, spent=spent)
    left = lane.usable[1:] if failure.code == "invalid_request" else lane.usable

    step = next_step(lease, failure, snapshot, fleet)

    if not isinstance(step, Requeue):
        assert spent == 8 or not left or failure.code == "content_policy"
        return
    assert Lane.parse(str(step.lane)) == step.lane and step.lane.usable == left != []
    has_another = any(STATES[members[index][2]][0] for index in lane.usable[1:])
    assert step.to_back == (probe and not has_another)
    assert 0 <= step.delay <= (0 if probe else min(2**spent, 60))


DRAW = """
    SELECT setseed(0.5), ARRAY(SELECT member FROM unnest(orchestrator.draw((
        ARRAY(SELECT c FROM json_populate_recordset(NULL::orchestrator.choice, %s) c),
        %s::text[], %s::integer[], 0), %s))) AS members"""
# Each member's provider and weight, from the least that a routes file takes to the greatest.
CHOICES = st.lists(
    st.tuples(st.sampled_from("abc"), st.integers(1, 9) | st.sampled_from([1e-6, 1e6])),
    min_size=1,
    max_size=5,
)
on_one_database = settings(
    max_examples=settings.default.max_examples // 4,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)


def draw(sql, choices, rooms, count):
    names = [name for name, _ in choices]
    listed = [{"member": i, "provider": p, "weight": w} for i, (p, w) in enumerate(choices)]
    first_has_the_room = [rooms[p] * (names.index(p) == i) for i, p in enumerate(names)]
    sql("SET search_path = orchestrator")
    return sql(DRAW, json.dumps(listed), names, first_has_the_room, count)[0]["members"]


@on_one_database
@given(CHOICES, st.fixed_dictionaries(dict.fromkeys("abc", st.integers(0, 5))))
def test_the_draw_fills_each_providers_room_and_no_more(sql, choices, rooms):
    room = Counter({name: rooms[name] for name, _ in choices})
    assert Counter(choices[i][0] for i in draw(sql, choices, rooms, room.total())) == room


@on_one_database
@given(CHOICES)
def test_the_draw_follows_any_weights(sql, choices):
    picks = Counter(draw(sql, choices, dict.fromkeys("abc", 2000), 2000))
    for index, (_, weight) in enumerate(choices):
        share = weight / sum(weight for _, weight in choices)
        assert abs(picks[index] - 2000 * share) <= 1 + 5 * sqrt(2000 * share * (1 - share))
