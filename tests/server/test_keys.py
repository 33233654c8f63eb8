"""Bearer keys, and the command that serves."""

import json
import re

import httpx
import pytest

from orchestrator import InvalidRequest, NotFound

OPEN = {"/healthz", "/readyz"}


def models(url, key):
    return httpx.get(f"{url}/v1/models", headers={"authorization": f"Bearer {key}"})


def test_a_key_works_until_it_is_revoked(cli, sql):
    server, url = cli.serve()
    [key] = cli("keys", "create", "--owner", "ann", "--name", "her app").stdout.split()
    assert url.startswith("http://127.0.0.1:")
    assert models(url, key).status_code == 200
    assert models(url, key[:-1]).status_code == 401

    [listed] = map(json.loads, cli("keys", "list", "--json").stdout.splitlines())
    assert (listed["role"], listed["owner"], listed["name"]) == ("owner", "ann", "her app")
    cli("keys", "revoke", listed["id"])
    assert models(url, key).status_code == 401
    everything = [
        sql("SELECT k::text FROM orchestrator.api_keys k"),
        cli("keys", "list"),
        server.lines,
    ]
    assert "her app" in str(everything) and key[-20:] not in str(everything)


def test_every_endpoint_needs_a_key(served, client):
    job = client.enqueue("x", route="text")
    paths = httpx.get(f"{served.url}/openapi.json").json()["paths"]
    for path in paths.keys() - OPEN:
        for method in paths[path]:
            filled = re.sub("{.*?}", "0", path.replace("{id}", job.id))
            assert httpx.request(method, served.url + filled).status_code == 401, path
    assert len(paths) > 10


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"owner": "ann", "admin": True},
        {"owner": None},
        {"owner": ""},
        {"admin": True, "name": "\n"},
    ],
)
def test_a_key_is_for_exactly_one_role(client, options):
    with pytest.raises(InvalidRequest):
        client.create_key(**options)
    assert client.list_keys() == []


def test_an_owner_lists_and_revokes_only_its_own(client):
    ann, bob = client.create_key(owner="ann"), client.create_key(owner="bob")
    assert ann.secret not in repr(ann)
    assert [(key.id, key.secret) for key in client.list_keys(owner="ann")] == [(ann.id, None)]
    with pytest.raises(NotFound):
        client.revoke_key(bob.id, owner="ann")
    assert (
        client.revoke_key(bob.secret).revoked_at == client.revoke_key(bob.id).revoked_at is not None
    )


def test_a_port_in_use_is_named(cli):
    _, url = cli.serve()
    assert "cannot listen" in cli("serve", "--port", url.rpartition(":")[2], code=2).stderr


def test_a_database_outage_is_a_503_that_names_no_host(cli, client, database_proxy):
    key = client.create_key(owner="ann").secret
    server, url = cli.serve()
    assert models(url, key).status_code == 200
    database_proxy.cut()
    down = models(url, key)
    assert (down.status_code, "retry-after" in down.headers) == (503, True)
    assert "127.0.0.1" not in down.text
    server.wait_for("a request failed", "127.0.0.1")
    database_proxy.mend()
    assert models(url, key).status_code == 200
