"""What a run has left in the database, the bucket and the logs, read with none of the product."""

import math
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from decimal import Decimal


@dataclass
class Attempt:
    provider: str
    began: float
    # Each machine that held it, and each token that it was held under.
    machines: list[str] = field(default_factory=list)
    tokens: set[str] = field(default_factory=set)
    ended: float = math.inf
    # Also `withdrawn`: a refusal that was folded into an earlier one, or a job given back.
    outcome: str = "running"
    code: str | None = None
    counted: bool = False
    cost: Decimal = Decimal(0)
    remote_ids: set[str] = field(default_factory=set)
    call: object = None


@dataclass
class Job:
    id: str
    prompt: str
    owner: str
    inputs: int
    # The status and outputs of each write that gave it a final state.
    endings: list[tuple[str, list]] = field(default_factory=list)
    erased: bool = False
    attempts: list[Attempt] = field(default_factory=list)

    @property
    def status(self):
        return self.endings[-1][0] if self.endings else None

    @property
    def outputs(self):
        return self.endings[-1][1] if self.status == "succeeded" else []


@dataclass
class Evidence:
    budgets: dict
    orders: list
    faults: list
    calls: list
    jobs: list[Job]
    # The prompts in the backend's own table.
    committed: set[str]
    objects: dict[str, bytes]
    # The ids of enqueues that a restart of PostgreSQL cut short.
    undecided_uploads: set[str]
    ledger: dict[tuple[str, str], Decimal]
    rows_left: dict[str, int]
    # Each job's id and status, as a webhook gave them.
    deliveries: list[tuple[str, str]]
    exit_codes: list[int]
    logs: dict[str, str]
    # Everything else that a secret could have reached.
    texts: dict[str, str]
    secrets: list[str]
    objects_after_erasure: list[str] = field(default_factory=list)


def collect(world, terms, orders, faults, rows_left):
    machines = {process.pid: m.name for m in world.machines for process in m.processes}
    jobs, calls = _read_history(world, machines), world.providers.log()
    _match(calls, jobs, {machine.key: machine.name for machine in world.machines})
    received = world.receiver.received
    ledger = world.sql("SELECT owner, provider, sum(cost) FROM orchestrator.usage GROUP BY 1, 2")
    uploads = world.sql("SELECT generation_id::text FROM orchestrator.uploads")
    logs = [*world.folder.glob("*.log"), world.cluster.folder / "server.log"]
    return Evidence(
        budgets=terms.budgets,
        orders=orders,
        faults=faults,
        calls=calls,
        jobs=jobs,
        committed={prompt for [prompt] in world.sql("SELECT prompt FROM orders")},
        objects=read_objects(world.bucket),
        undecided_uploads={job_id for [job_id] in uploads},
        ledger={(owner, provider): cost for owner, provider, cost in ledger},
        rows_left=rows_left,
        deliveries=[(each.job["id"], each.job["status"]) for each in received],
        exit_codes=[
            process.poll()
            for machine in world.machines
            for process in machine.processes
            if process.pid not in machine.killed
        ],
        logs={path.name: path.read_text() for path in logs},
        texts=_read_tables(world)
        | {
            "webhooks": str(received),
            "events": str([order.streamed for order in orders]),
            "downloads": str(world.sandbox.simulator.downloads),
        },
        secrets=world.secrets,
    )


def read_objects(bucket):
    client, keys = bucket.meta.client, [each.key for each in bucket.objects.all()]
    with ThreadPoolExecutor(4) as threads:
        contents = threads.map(
            lambda key: client.get_object(Bucket=bucket.name, Key=key)["Body"].read(), keys
        )
        return {key.removeprefix("app/"): data for key, data in zip(keys, contents, strict=True)}


def _read_tables(world):
    names = world.sql(
        """SELECT schemaname || '.' || tablename FROM pg_tables
           WHERE schemaname IN ('orchestrator', 'witness')"""
    )
    return {name: str(world.sql(f"SELECT t::text FROM {name} t")) for [name] in names}


def _read_history(world, machines):
    jobs, latest = {}, {}
    epoch = time.time() - time.monotonic()
    changes = """SELECT date_part('epoch', at), of_table, operation, content
                 FROM witness.changes ORDER BY place"""
    for at, table, operation, row in world.sql(changes):
        if table == "generations":
            new = Job(row["id"], row["prompt"], row["owner"], len(row["inputs"]))
            job = jobs.setdefault(row["id"], new)
            job.erased = operation == "DELETE"
            if row["final_status"] and not job.erased:
                job.endings.append((row["final_status"], row["outputs"]))
            continue
        which = row["generation_id"], row["number"]
        if operation == "INSERT":
            latest[which] = Attempt(row["provider"], at - epoch)
            jobs[row["generation_id"]].attempts.append(latest[which])
        if latest[which].outcome == "running":
            _update(latest[which], row, operation, at - epoch, machines)
    return list(jobs.values())


def _update(attempt, row, operation, at, machines):
    attempt.machines.append(machines[int(row["worker"].split("-")[-2])])
    attempt.tokens.add(row["token"])
    attempt.remote_ids |= {job["id"] for job in (row["remote_jobs"] or {}).values()}
    if operation == "DELETE":
        attempt.outcome, attempt.ended = "withdrawn", at
    elif row["outcome"] != "running":
        attempt.outcome, attempt.ended, attempt.counted = row["outcome"], at, row["counted"]
        attempt.code = row["error"] and row["error"]["code"]
        attempt.cost = Decimal(str(row["cost"]))


def _match(calls, jobs, machine_with):
    """Gives each call to the last attempt before it by that machine that has none yet."""
    attempts = defaultdict(list)
    for job in jobs:
        for attempt in job.attempts:
            attempts[job.prompt, attempt.provider, attempt.machines[0]].append(attempt)
    for call in calls:
        candidates = attempts[call.prompt, call.provider, machine_with[call.key]]
        if free := [each for each in candidates if each.began < call.began and not each.call]:
            free[-1].call = call
