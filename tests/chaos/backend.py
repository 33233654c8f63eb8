"""A backend that enqueues, follows, cancels and erases, and repeats whatever an outage refuses."""

import random
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass

import psycopg

from orchestrator import BudgetExceeded, DatabaseError, NotFound, StorageError
from tests.support.samples import picture

JOBS_PER_SECOND = 40
_ROUTES = {"text": 40, "image": 25, "polled": 20, "edit": 10, "urgent": 5}


@dataclass
class Order:
    """What the backend asked for, and was told."""

    prompt: str
    request: dict
    # `commit` or `rollback`, where it is enqueued in the backend's own transaction.
    transaction: str | None
    # `follow`, `cancel` or `erase`.
    action: str | None
    after: float
    job_id: str | None = None
    # The job's status as `cancel` or its last event gave it, and the text that events added up to.
    told: str | None = None
    streamed: str | None = None


def plan_orders(count, seed):
    chance = random.Random(f"{seed} orders")
    return [_order(f"job {number}", chance) for number in range(count)]


def _order(prompt, chance):
    [route] = chance.choices(list(_ROUTES), list(_ROUTES.values()))
    owner = "capped" if chance.random() < 0.02 else f"user {chance.randrange(50)}"
    request = {"route": route, "owner": "thrifty" if route == "urgent" else owner, "key": prompt}
    if route == "edit":
        request["inputs"] = [picture()]
    if route == "image":
        request["n"] = chance.choice([1, 1, 2])
    [transaction] = chance.choices([None, "commit", "rollback"], [85, 10, 5])
    [action] = chance.choices([None, "follow", "cancel", "erase"], [88, 3, 5, 4])
    return Order(prompt, request, transaction, action, after=chance.uniform(0, 2))


class Backend:
    def __init__(self, client, database_url):
        self._client = client
        self._database_url = database_url
        self._actions = ThreadPoolExecutor(200)
        self._acting = []

    def place(self, orders):
        """At a steady pace. Returns once each has been enqueued."""
        with ThreadPoolExecutor(16) as threads:
            placing = []
            for order in orders:
                placing.append(threads.submit(self._place, order))
                time.sleep(1 / JOBS_PER_SECOND)
        for each in placing:
            each.result()

    def finish(self):
        self._actions.shutdown()
        for each in self._acting:
            each.result()

    def _place(self, order):
        with suppress(BudgetExceeded):
            _patiently(self._enqueue, order)
        if order.job_id and order.action:
            act = getattr(self, f"_{order.action}")
            self._acting.append(self._actions.submit(_patiently, act, order))

    def _enqueue(self, order):
        if not order.transaction:
            order.job_id = self._client.enqueue(order.prompt, **order.request).id
            return
        with psycopg.connect(self._database_url) as connection:
            connection.execute(
                "INSERT INTO orders VALUES (%s) ON CONFLICT DO NOTHING", [order.prompt]
            )
            job = self._client.enqueue(order.prompt, **order.request, connection=connection)
            getattr(connection, order.transaction)()
        order.job_id = job.id if order.transaction == "commit" else None

    def _follow(self, order):
        text = ""
        for event in self._client.events(order.job_id):
            text = "" if event.type == "restart" else text + (event.text or "")
        order.told, order.streamed = event.job.status, text

    def _cancel(self, order):
        time.sleep(order.after)
        order.told = self._client.cancel(order.job_id).status

    def _erase(self, order):
        time.sleep(order.after)
        with suppress(NotFound):  # An earlier try did it, and its answer was lost.
            self._client.erase(order.job_id)


def _patiently(act, order):
    while True:
        with suppress(DatabaseError, StorageError, psycopg.OperationalError):
            return act(order)
        time.sleep(0.3)
