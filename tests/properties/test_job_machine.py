"""Any history of jobs, on real PostgreSQL, goes as `job_model` says that it does."""

from collections import Counter
from contextlib import contextmanager, nullcontext
from datetime import timedelta
from pprint import pformat
from uuid import uuid4

import pytest
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from orchestrator.db import leases, remote, upkeep
from orchestrator.domain.errors import InvalidRequest, Refused
from orchestrator.domain.failure import Failure
from orchestrator.domain.lease import HandedBack, RemoteJob, Submission
from tests.properties.endings import ENDINGS
from tests.properties.job_model import LEASE, MAX_FAILOVER, MEMBERS, ROUTES_FILE, Job, Model
from tests.support.by_hand import PERIOD

OWNERS = st.sampled_from(["ann", "bob"])
REQUESTS = st.fixed_dictionaries(
    {
        "route": st.sampled_from(list(MEMBERS)),
        "owner": OWNERS,
        "key": st.sampled_from([None, None, "k", "l"]),
        "n": st.sampled_from([1, 1, 2]),
        "priority": st.sampled_from(["normal", "normal", "high"]),
        "delay": st.sampled_from([0, 0, 0, 0, 10, 400]),
    }
)
LIMITS = st.fixed_dictionaries(
    {
        "max_running": st.sampled_from([None, 1, 0, 1, 2]),
        "max_queued": st.sampled_from([None, None, 3]),
        "daily_budget": st.sampled_from([None, None, 1, 3, 6]),
    }
)
SLOTS = st.sampled_from([4, 1, 2, 3])
# Which job or lease, among however many there are.
WHICH = st.integers(0, 11)

_JOBS = """
    SELECT g.id::text, ARRAY(SELECT 'queued' FROM queue WHERE id = g.id
                             UNION ALL SELECT 'running' FROM leases WHERE id = g.id
                             UNION ALL SELECT final_status WHERE final_status IS NOT NULL),
           error ->> 'code', (SELECT token::text FROM leases WHERE id = g.id),
           (SELECT count(*) FROM calls WHERE generation_id = g.id AND counted),
           (SELECT count(*) FROM calls WHERE generation_id = g.id AND outcome = 'running'),
           CASE WHEN final_status IS NOT NULL THEN describe(g.id)::text END
    FROM generations g"""
_TOTALS = """
    SELECT ARRAY(SELECT id FROM queue UNION SELECT id FROM leases
                 UNION SELECT generation_id FROM calls EXCEPT SELECT id FROM generations),
           json_build_object('both', queued_on('both'), 'one', queued_on('one')),
           ARRAY(SELECT remote_id FROM unwanted),
           ARRAY(SELECT json_build_array(owner, day - date 'epoch', provider,
                                         known + estimated + possibly_billed) FROM ledger)"""

with_jobs = precondition(lambda self: self.model.jobs)
with_leases = precondition(lambda self: self.given)


class Jobs(RuleBasedStateMachine):
    def __init__(self, world):
        super().__init__()
        world.start_afresh()
        self.world, self.run, self.client = world, world.run, world.client
        self.model = Model()
        self.given = []  # Every lease that a worker was given, whether or not it still holds.
        self.succeeded = []
        self.finished = {}

    @initialize(requests=st.lists(REQUESTS, min_size=5, max_size=8), limits=LIMITS, slots=SLOTS)
    def begin(self, requests, limits, slots):
        for request in requests:
            self.enqueue(request)
        self.set_limits("ann", limits)
        self.claim(slots, False)

    @rule(request=REQUESTS)
    def enqueue(self, request):
        *fields, delay = (
            request[name] for name in ("route", "owner", "key", "n", "priority", "delay")
        )
        job = Job(*fields, start=self.model.now + delay, ready=self.model.place(delay))
        options = {name: value for name, value in request.items() if name != "delay"}
        self._add(
            job, lambda: self.client.enqueue("a fox", **options, start_at=timedelta(0, delay))
        )

    @with_jobs
    @rule(which=WHICH)
    def retry(self, which):
        ended = self.model.having("failed") + self.model.having("cancelled")
        old = pick(ended or self.model.jobs.values(), which)
        if not ended:
            with pytest.raises(InvalidRequest, match="only a failed or cancelled"):
                self.client.retry(old.id)
            return
        ready = (
            (*old.ready, *self.model.place()) if old.start > self.model.now else self.model.place()
        )
        job = Job(old.route, old.owner, f"retry:{old.id}", old.n, old.priority, ready[0], ready)
        self._add(job, lambda: self.client.retry(old.id))

    @rule(slots=SLOTS, answer_is_lost=st.booleans())
    def claim(self, slots, answer_is_lost, is_first=True):
        model = self.model
        taken = self.world.claim(slots, answer_is_lost=answer_is_lost)
        for lease in taken:
            job = model.jobs[lease.id]
            if job.attempt:
                assert job.attempt.token is None and lease.polled
                job.attempt.token, job.attempt.expires = lease.token, model.now + LEASE
            else:
                assert not job.ending and not self._unheld()
                assert model.is_first_in_line(job) and lease.provider == model.member_for(job)
                model.start(job, lease.provider, lease.token)
            expected = (job.attempt.call.is_probe, job.attempt.reserved, job.spent)
            assert (lease.probe, lease.reserved, lease.spent) == expected
        self.given += taken
        if len(taken) < slots:
            left = self._unheld() + list(filter(model.must_start, model.having("queued")))
            if left and is_first:
                # An owner who cannot reserve enough only passes the turn on, to the next claim.
                self.claim(slots - len(taken), False, is_first=False)
            assert is_first or not left, pformat([left, self.world.everything()])

    @with_leases
    @rule(
        endings=st.dictionaries(WHICH, ENDINGS, min_size=1, max_size=3),
        twice=st.booleans(),
        then_claim=st.booleans(),
    )
    def settle(self, endings, twice, then_claim):
        batch = {}
        for which, failure in endings.items():
            lease = self._lease(which)
            batch[lease.id, lease.token] = lease, failure
        self._settle(list(batch.values()), twice)
        if then_claim:
            self.claim(3, False)

    @with_leases
    @rule(which=WHICH)
    def renew(self, which):
        lease = self._lease(which)
        job = self.model.holder(lease)
        with self._writing_only_if(job):
            assert self.run(leases.renew([lease])) == ([] if job else [0])
        if job:
            job.attempt.expires = self.model.now + LEASE

    @with_leases
    @rule(which=WHICH, twice=st.booleans(), then_hand_back=st.booleans())
    def save_a_remote_id(self, which, twice, then_hand_back):
        lease, remote_job = self._lease(which), RemoteJob(id=str(uuid4()))
        job = self.model.holder(lease)
        part = len(job.attempt.remote_ids) if job else 0
        saved = Submission(
            lease.id, lease.token, lease.attempt, lease.provider, "key", part, remote_job
        )
        with self._writing_only_if(job, but="unwanted"):
            assert self.run(remote.save([saved])) == ([] if job else [0])
        if job:
            job.attempt.remote_ids.append(remote_job.id)
        else:
            self.model.disown(lease.provider, remote_job.id)
        if then_hand_back:
            self._hand_back(lease)
        if twice:
            with self._writing_only_if(False):
                self.run(remote.save([saved]))

    @with_leases
    @rule(which=WHICH)
    def hand_back(self, which):
        self._hand_back(self._lease(which))

    @rule(after=st.sampled_from([0, LEASE - 1, LEASE]), dies=st.booleans())
    def reclaim(self, after, dies):
        """The reclaimer may itself die before it has sent the jobs on."""
        self.pass_time(after)
        model, token = self.model, str(uuid4())
        always_in_touch = leases.Taken(leases=[], at="9999-01-01", back_since="2000-01-01")
        taken = self.run(leases.take_expired(token, PERIOD, [], always_in_touch, False)).leases
        expired = [job.id for job in model.having("running") if job.attempt.expires <= model.now]
        assert sorted(lease.id for lease in taken) == sorted(expired)
        for lease in sorted(taken, key=lambda lease: lease.id):
            attempt = model.jobs[lease.id].attempt
            attempt.token, attempt.expires = token, model.now + LEASE
            assert bool(lease.polled) == bool(attempt.remote_ids)
            if lease.polled and not dies:
                self._hand_back(lease)
            elif not dies:
                self._settle([(lease, Failure("worker_lost", "by hand", lost=True))], False)

    @with_jobs
    @rule(which=WHICH, erase=st.booleans(), then_claim=st.booleans())
    def cancel(self, which, erase, then_claim):
        job = pick([*self.model.having("running"), *self.model.jobs.values()], which)
        self.model.stop(job, "cancelled")
        if erase:
            assert self.client.erase(job.id).jobs == 1
            del self.model.jobs[job.id]
        else:
            assert self.client.cancel(job.id).status == job.status
        if then_claim:
            self.claim(3, False)

    @precondition(lambda self: len(self.given) > 5)
    @rule(owner=OWNERS)
    def erase_an_owner(self, owner):
        theirs = [job for job in self.model.jobs.values() if job.owner == owner]
        assert self.client.erase(owner=owner).jobs == len(theirs)
        for job in theirs:
            self.model.stop(self.model.jobs.pop(job.id), "cancelled")

    @rule(owner=OWNERS, limits=LIMITS)
    def set_limits(self, owner, limits):
        self.client.set_limits(owner, **limits)
        self.model.limits[owner].clear()
        self.model.limits[owner] |= {name: n for name, n in limits.items() if n is not None}

    @rule(seconds=st.sampled_from([1, 5, 10, 60, 200]))
    def pass_time(self, seconds):
        self.world.pass_time(seconds)
        self.model.now += seconds

    @rule()
    def keep_up(self):
        self.run(upkeep.stop_overdue())
        for lane in self.run(upkeep.queued_lanes()):
            self.run(upkeep.fail_overdue(lane, "by hand"))
        self.model.expire()
        self.run(upkeep.forget_empty_lanes())
        self.run(leases.hung_up(list(self.model.hangups)))
        for job in self.run(remote.take_unwanted({"a": "key", "b": "key"}, 100)):
            self.run(remote.forget(job))
        self.model.hangups, self.model.unwanted = {}, {}

    @invariant()
    def each_job_is_in_one_place_and_a_final_state_never_changes(self):
        rows = {job_id: row for job_id, *row in self.world.rows(_JOBS)}
        assert rows.keys() == self.model.jobs.keys()
        for job in self.model.jobs.values():
            places, code, token, counted, running, final = rows[job.id]
            assert (places, code) == ([job.status], job.ending and job.ending[1])
            assert (token, running) == ((job.attempt.token, 1) if job.attempt else (None, 0))
            assert counted == job.spent + running <= MAX_FAILOVER[job.route] + 1
            assert not final or final == self.finished.setdefault(job.id, final)

    @invariant()
    def the_totals_add_up(self):
        [(orphans, depths, unwanted, ledger)] = self.world.rows(_TOTALS)
        assert not orphans
        assert depths == {route: len(self.model.having("queued", route=route)) for route in MEMBERS}
        assert set(unwanted) == self.model.unwanted.keys()
        expected = Counter(self.model.ledger)
        for (_, day, provider), cost in self.model.ledger.items():
            expected["", day, provider] += cost
        assert {tuple(account): cost for *account, cost in ledger} == expected

    def _add(self, job, enqueue):
        expected = self.model.verdict(job)
        with self._writing_only_if(expected is job):
            try:
                job.id = enqueue().id
            except Refused as refusal:
                assert type(refusal).__name__ == expected
                return
        assert isinstance(expected, Job) and job.id == expected.id
        assert (job.id in self.model.jobs) == (expected is not job)
        self.model.jobs[job.id] = expected

    def _settle(self, batch, twice):
        model = self.model
        batch.sort(key=lambda each: each[0].provider)
        written = [self.world.settlement(lease, failure) for lease, failure in batch]
        holders = [model.holder(lease) for lease, _ in batch]
        steps = [job and self._next_place(job, s) for job, s in zip(holders, written, strict=True)]
        with self._writing_only_if(any(holders)):
            answers = [self.run(leases.settle(written))]
        if twice:
            with self._writing_only_if(False):
                answers.append(self.run(leases.settle(written)))
        for index, ((lease, failure), job) in enumerate(zip(batch, holders, strict=True)):
            if job:
                assert index not in answers[0]
                model.settle(job, failure, written[index].delay)
                job.tried, job.ready = steps[index]
                self.succeeded += [] if failure else [lease]
            if not failure:  # On this answer, a worker keeps or deletes what it has stored.
                is_kept = lease in self.succeeded and lease.id in model.jobs
                assert all((index not in lost) == is_kept for lost in answers)

    def _next_place(self, job, settlement):
        """These are the worker's to decide, and test_routing_rules.py has their rules."""
        marks = zip(MEMBERS[job.route], (settlement.lane or ":").split(":")[1], strict=False)
        tried = {member for member, mark in marks if mark == "t"}
        return tried, self.model.place() if settlement.to_back else job.ready

    def _hand_back(self, lease):
        job = self.model.holder(lease)
        is_polled = job and job.attempt.remote_ids
        with self._writing_only_if(is_polled):
            assert self.run(leases.hand_back([HandedBack(lease)])) == ([] if is_polled else [0])
        if is_polled:
            job.attempt.token, job.attempt.expires = None, self.model.now + LEASE

    def _lease(self, which):
        """Mostly one that holds."""
        held = list(filter(self.model.holder, self.given))
        return pick(held if held and which < 9 else self.given[::-1], which)

    def _unheld(self):
        return [job for job in self.model.having("running") if job.attempt.token is None]

    def _writing_only_if(self, may_write, but=None):
        return nullcontext() if may_write else self._writing_nothing(but)

    @contextmanager
    def _writing_nothing(self, but):
        before = self.world.everything() | {but: None}
        yield
        assert self.world.everything() | {but: None} == before


def pick(among, which):
    return list(among)[which % len(among)]


def test_any_history_of_jobs(sandbox, world):
    sandbox.apply(ROUTES_FILE)
    world.explore(Jobs, share=0.3, steps=40)
