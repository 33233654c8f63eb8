"""The short form of `make chaos`, and proof that each of its checks can fail."""

import copy
import math

import pytest

from tests.chaos import checks
from tests.chaos.run import run

pytestmark = pytest.mark.timeout(1200)


def test_a_short_run_is_clean_and_any_tampering_shows(tmp_path):
    seen = run(tmp_path, jobs=1200, seed=1)
    assert checks.violations(seen) == {}
    assert {"kill", "freeze", "partition"} <= {fault.kind for fault in seen.faults}
    assert sum(job.status == "succeeded" for job in seen.jobs) > len(seen.orders) / 2

    assert TAMPERINGS.keys() == set(checks.CHECKS)
    for check, tamper in TAMPERINGS.items():
        forged = copy.deepcopy(seen)
        tamper(forged)
        assert list(check(forged)), check.__name__


def test_the_checker_catches_a_build_without_the_fence(tmp_path):
    # A worker must wake just as another has its job, which not every freeze brings about.
    runs = (run(tmp_path / str(n), 800, n, fence=False, only={"freeze"}) for n in range(3))
    assert any(list(checks.outputs_come_from_the_last_attempt(seen)) for seen in runs)


def an_image_job(seen, provider="painter"):
    return next(
        job
        for job in seen.jobs
        if job.outputs and not job.erased and job.attempts[-1].provider == provider
    )


def lose_a_remote_job(seen):
    an_image_job(seen, "replicate").attempts[-1].outcome = "unknown"


def leave_a_remote_job(seen):
    an_image_job(seen, "replicate").attempts[-1].call.ended = math.inf


TAMPERINGS = {
    checks.each_job_ends_once: lambda seen: seen.jobs[0].endings.append(("failed", [])),
    checks.everyone_is_told_the_same: lambda seen: seen.deliveries.append(
        (an_image_job(seen).id, "failed")
    ),
    checks.outputs_are_stored_whole: lambda seen: seen.objects.update(
        {an_image_job(seen).outputs[0]["key"]: b"other bytes"}
    ),
    checks.outputs_come_from_the_last_attempt: lambda seen: (
        an_image_job(seen).attempts[-1].call.made.append("another")
    ),
    checks.no_object_is_orphaned: lambda seen: seen.objects.update({"outputs/a/b/c/1-1.png": b""}),
    checks.each_call_has_an_attempt: lambda seen: seen.calls.append(copy.copy(seen.calls[0])),
    checks.nothing_is_bought_twice: lose_a_remote_job,
    checks.remote_jobs_are_not_left_running: leave_a_remote_job,
    checks.limits_hold: lambda seen: seen.jobs.extend(seen.jobs * 4),
    checks.the_ledger_covers_the_bills: lambda seen: seen.ledger.popitem(),
    checks.no_secret_shows: lambda seen: seen.logs.update({"a.log": f"a {seen.secrets[0]}"}),
    checks.nothing_breaks_inside: lambda seen: seen.exit_codes.append(1),
}
