"""deploy/Dockerfile, as far as it can be checked with no Docker engine."""

import json
import re
import tomllib

from tests.deploy.tools import DEPLOY, ROOT, manifests

DOCKERFILE = (DEPLOY / "Dockerfile").read_text()
PYPROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())


def instructions(name):
    return re.findall(rf"^{name} (?!--from)(.*)", DOCKERFILE, re.MULTILINE)


def test_it_gets_what_the_wheel_is_made_of_and_nothing_else():
    wheel = PYPROJECT["tool"]["hatch"]["build"]["targets"]["wheel"]
    needed = {"pyproject.toml", "constraints.txt", PYPROJECT["project"]["readme"]}
    needed |= {*wheel["packages"], *wheel["force-include"]}
    assert {path for line in instructions("COPY") for path in line.split()[:-1]} == needed
    rules = (ROOT / ".dockerignore").read_text().splitlines()
    assert "*" in rules and {rule[1:] for rule in rules if rule.startswith("!")} == needed


def test_its_extras_exist():
    """Of an unknown one, pip only warns."""
    named = ",".join(re.findall(r"EXTRAS=(\S+)", DOCKERFILE)).split(",")
    assert {"server", "local"} <= set(named) <= set(PYPROJECT["project"]["optional-dependencies"])


def test_it_runs_the_command_as_the_user_that_pods_name(cli):
    [user], [entrypoint], [command] = map(instructions, ("USER", "ENTRYPOINT", "CMD"))
    pod = manifests("base")["Deployment", "orchestrator-worker"]["spec"]["template"]["spec"]
    assert user == "{runAsUser}:{runAsGroup}".format(**pod["securityContext"])
    assert json.loads(entrypoint) == list(PYPROJECT["project"]["scripts"])
    cli.start(*json.loads(command)).wait_for('"started"')
