"""Erasing an account leaves its name nowhere, and the totals as they were."""

from decimal import Decimal

from tests.support.samples import picture, routes, run, stored_files
from tests.test_erase import dump

OWNER = "ann@example.com"


def test_nothing_names_it_afterwards(sandbox, client, cli):
    sandbox.apply(routes("a, cost = 0.04", kind="image"))
    for owner in ("stays", "goes-too", OWNER):
        client.create_key(owner=owner, name=f"the phone of {owner}")
        client.set_limits(owner, daily_budget=5)
        client.enqueue("a fox", owner=owner)
        sandbox.drain()
    client.enqueue("still queued", owner=OWNER, inputs=[picture()])

    cli("erase", "--owner", OWNER, "--account", "--dry-run")
    assert client.list_keys(owner=OWNER)[0].revoked_at is None
    assert cli.json("erase", "--owner", OWNER, "--account") == {"jobs": 2, "objects": 3}
    cli("erase", "--owner", "goes-too", "--account")

    assert OWNER not in dump(sandbox)
    assert len(stored_files(sandbox)) == 2
    assert [key.owner for key in client.list_keys()] == ["stays"]
    assert client.limits("stays").daily_budget == 5
    costs = {row.owner: row.cost for row in client.usage(by=["owner"])}
    assert costs == {"(erased)": Decimal("0.08"), "stays": Decimal("0.04")}
    assert client.usage(by=())[0].cost == Decimal("0.12")


def test_it_takes_one_customers_name_and_nothing_else(sandbox, client, cli):
    job = run(sandbox, route="text")
    for arguments in ([], [job.id], [job.id, "--owner", "default"], ["--owner", "default"]):
        cli("erase", "--account", *arguments, code=2)
    assert client.list() == [job]
