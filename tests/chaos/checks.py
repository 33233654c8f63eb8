"""The promises, each as a function of the evidence that yields whatever breaks it."""

import hashlib
import math
import re
from collections import Counter, defaultdict, namedtuple
from decimal import Decimal
from itertools import accumulate

from tests.chaos import terms

Span = namedtuple("Span", "began ended")


def each_job_ends_once(seen):
    by_prompt = defaultdict(list)
    for job in seen.jobs:
        by_prompt[job.prompt].append(job)
        if len(job.endings) != 1:
            yield f"{job.id} has the endings {job.endings}"
        if any(attempt.outcome == "running" for attempt in job.attempts):
            yield f"{job.id} has an attempt that never ended"
        if sum(attempt.counted for attempt in job.attempts) > terms.MAX_ATTEMPTS:
            yield f"{job.id} spent more attempts than its route allows"
    for order in seen.orders:
        jobs = by_prompt[order.prompt]
        if [job.id for job in jobs] != ([order.job_id] if order.job_id else []):
            yield f"{order.prompt} was enqueued as {order.job_id}, and has {len(jobs)} jobs"
        elif order.transaction and (order.prompt in seen.committed) != bool(jobs):
            yield f"{order.prompt} did not commit together with its job"
        elif jobs and jobs[0].erased != (order.action == "erase"):
            yield f"{order.job_id} was erased unasked, or not erased"
    for table, count in seen.rows_left.items():
        yield f"{count} rows are left in {table}"


def everyone_is_told_the_same(seen):
    jobs, delivered = {job.id: job for job in seen.jobs}, set(seen.deliveries)
    for job_id, status in delivered:
        if jobs[job_id].status != status:
            yield f"a webhook said that {job_id} had {status}"
    for job in seen.jobs:
        if not job.erased and (job.id, job.status) not in delivered:
            yield f"no webhook told of {job.id}"
    for order in (order for order in seen.orders if order.told):
        job = jobs[order.job_id]
        text = "".join(output.get("text") or "" for output in job.outputs)
        if order.told != job.status or (job.outputs and order.streamed not in (None, text)):
            yield f"the backend was told something else of {job.id}"


def outputs_are_stored_whole(seen):
    for job in (job for job in seen.jobs if not job.erased):
        for output in (output for output in job.outputs if output["kind"] == "image"):
            if hashlib.sha256(seen.objects.get(output["key"], b"")).hexdigest() != output["sha256"]:
                yield f"{output['key']} is missing, or has another hash"
            if seen.objects.get(output["thumbnail_key"], b"")[8:12] != b"WEBP":
                yield f"{output['thumbnail_key']} is missing"
        if job.inputs and _input_key(job) not in seen.objects:
            yield f"the input of {job.id} is missing"


def outputs_come_from_the_last_attempt(seen):
    """What the fence is for: a worker that has lost its lease writes nothing."""
    for job in (job for job in seen.jobs if job.status == "succeeded"):
        *earlier, last = job.attempts
        got = [each.get("sha256") or each["text"].partition(" word")[0] for each in job.outputs]
        if not (last.outcome == "succeeded" and last.call and last.call.is_good):
            yield f"{job.id} succeeded, and its last attempt did not"
        elif got != last.call.made or any(each.outcome == "succeeded" for each in earlier):
            yield f"the outputs of {job.id} are not those of its last attempt"


def no_object_is_orphaned(seen):
    stranded = stranded_objects(seen)
    yield from (f"{key} belongs to no job" for key in _unnamed(seen) if key not in stranded)
    yield from (f"{key} outlasted the erasure of all" for key in seen.objects_after_erasure)


def each_call_has_an_attempt(seen):
    matched = {id(attempt.call) for _, attempt in _attempts(seen)}
    for call in (call for call in seen.calls if id(call) not in matched):
        yield f"{call.provider} got a call for {call.prompt} that has no attempt"


def nothing_is_bought_twice(seen):
    """A good result goes unused only if it was no longer wanted, or its worker was struck."""
    for job, attempt in _attempts(seen):
        call = attempt.call
        if not call or not call.is_good or attempt.outcome in ("succeeded", "cancelled"):
            continue
        if attempt.remote_ids:
            if attempt.code != "timeout" or attempt.ended - attempt.began < terms.RUN_TIMEOUT:
                yield f"{job.id} did not resume {call.remote_id}: {attempt.code}"
        elif _was_late(attempt) or _was_starved(seen, attempt):
            continue
        elif not _was_struck(seen, attempt, "kill", "freeze", "partition"):
            yield f"{job.id} lost a result, with its worker unharmed: {attempt.code}"
        elif call.began > attempt.ended + 1 and not _was_struck(seen, attempt, "freeze"):
            yield f"{job.id} was sent to {call.provider} after its lease had been taken"


def remote_jobs_are_not_left_running(seen):
    for job, attempt in _attempts(seen):
        if attempt.remote_ids and attempt.call and attempt.call.ended == math.inf:
            yield f"{attempt.call.remote_id} of {job.id} was never cancelled"


def limits_hold(seen):
    for name, (reached, limit) in limits(seen).items():
        if reached > limit:
            yield f"{name} reached {reached}, and its limit is {limit}"


def the_ledger_covers_the_bills(seen):
    booked, billed = defaultdict(Decimal), _bills(seen)
    for job, attempt in _attempts(seen):
        booked[job.owner, attempt.provider] += attempt.cost
    for account in booked.keys() | billed.keys() | seen.ledger.keys():
        if not billed[account] <= booked[account] == seen.ledger.get(account, 0):
            yield (
                f"{account} was billed {billed[account]}; its attempts say {booked[account]}, "
                f"and the ledger {seen.ledger.get(account)}"
            )


def no_secret_shows(seen):
    places = seen.texts | seen.logs | {"the bucket": str(seen.objects)}
    for place, text in places.items():
        if any(secret in text for secret in seen.secrets):
            yield f"a secret is in {place}"


def nothing_breaks_inside(seen):
    yield from (f"a worker's exit code is {code}" for code in seen.exit_codes if code != 0)
    for name, text in seen.logs.items():
        for line in re.findall(r'.*(?:Traceback|"level": "error"|"internal"| ERROR: ).*', text):
            yield f"{name}: {line[:300]}"


CHECKS = (
    each_job_ends_once,
    everyone_is_told_the_same,
    outputs_are_stored_whole,
    outputs_come_from_the_last_attempt,
    no_object_is_orphaned,
    each_call_has_an_attempt,
    nothing_is_bought_twice,
    remote_jobs_are_not_left_running,
    limits_hold,
    the_ledger_covers_the_bills,
    no_secret_shows,
    nothing_breaks_inside,
)


def violations(seen):
    return {check.__name__: found for check in CHECKS if (found := list(check(seen)))}


def limits(seen):
    """What each limit reached by the providers' logs and by the attempts, and what it allows."""
    bills, found = _bills(seen), {}
    for name, limit in (terms.MAX_CONCURRENCY | terms.MAX_RUNNING).items():
        ours = [
            attempt for job, attempt in _attempts(seen) if name in (job.owner, attempt.provider)
        ]
        peaks = _peak((a.began, a.ended) for a in ours), _peak(_work(a) for a in ours if a.call)
        found[f"running for {name}"] = max(peaks), limit
    for name, limit in terms.REQUESTS_PER_MINUTE.items():
        ours = [attempt for _, attempt in _attempts(seen) if attempt.provider == name]
        # A call arrives after its attempt begins: within a second, unless its worker is held up.
        calls = [a.call for a in ours if a.call and a.call.began < a.began + 1]
        minutes = [(a.began, a.began + 60) for a in ours], [(c.began, c.began + 59) for c in calls]
        found[f"calls a minute at {name}"] = max(map(_peak, minutes)), limit
    for name, budget in seen.budgets.items():
        found[f"USD for {name}"] = sum(v for account, v in bills.items() if name in account), budget
    return found


def stranded_objects(seen):
    """Those that upkeep must leave, since it cannot tell a restart of PostgreSQL from a copy."""
    restarts = [fault for fault in seen.faults if fault.kind == "crash_postgres"]
    folders = {
        f"{job.id}/{token}"
        for job, attempt in _attempts(seen)
        if not job.erased and any(_overlap(attempt, restart) for restart in restarts)
        for token in attempt.tokens
    }
    return {
        key
        for key in _unnamed(seen)
        if "/".join(key.split("/")[2:-1]) in folders | seen.undecided_uploads
    }


def _attempts(seen):
    return ((job, attempt) for job in seen.jobs for attempt in job.attempts)


def _input_key(job):
    return f"inputs/{hashlib.sha256(job.owner.encode()).hexdigest()[:32]}/{job.id}/1.png"


def _unnamed(seen):
    jobs = [job for job in seen.jobs if not job.erased]
    named = {each.get(k) for job in jobs for each in job.outputs for k in ("key", "thumbnail_key")}
    return seen.objects.keys() - named - {_input_key(job) for job in jobs if job.inputs}


def _overlap(one, other):
    return one.began < other.ended and other.began < one.ended


def _was_struck(seen, attempt, *kinds):
    return any(
        fault.kind in kinds and fault.machine in attempt.machines and _overlap(attempt, fault)
        for fault in seen.faults
    )


def _was_late(attempt):
    return attempt.code == "timeout" and attempt.call.ended > attempt.began + terms.TIMEOUT - 1


def _was_starved(seen, attempt):
    """Too busy a machine holds up proxies and providers, which is a fault that nobody planned."""
    span = Span(attempt.began, max(attempt.ended, attempt.call.began))
    return any(fault.kind == "starvation" and _overlap(span, fault) for fault in seen.faults)


def _work(attempt):
    """When the provider worked on it. Nobody can stop a call that was lost, nor one at once."""
    is_let_go = attempt.outcome in ("unknown", "cancelled")
    return attempt.call.began, min(attempt.call.ended, attempt.ended if is_let_go else math.inf)


def _peak(spans):
    steps = sorted(step for a, b in spans if a < b for step in ((a, 1), (b, -1)))
    return max(accumulate(change for _, change in steps), default=0)


def _bills(seen):
    owners, bills = {job.prompt: job.owner for job in seen.jobs}, Counter()
    for call in (call for call in seen.calls if call.is_billed):
        bills[owners.get(call.prompt), call.provider] += terms.PRICES[call.provider] * call.outputs
    return bills
