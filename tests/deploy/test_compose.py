"""deploy/compose. With no Docker engine, each service's command runs as a plain process."""

import json
import re
import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager
from graphlib import TopologicalSorter
from pathlib import Path

import httpx
import pytest

from tests.deploy.rehearsal import Daemon, is_open_to_others, longest_stop, simulated
from tests.deploy.tools import DEPLOY, program, psql, run, run_with_mc
from tests.support.processes import until
from tests.support.s3 import free_port, wait_until_serving


@pytest.fixture
def folder(tmp_path):
    """A copy, without the developer's own secrets."""
    shutil.copytree(DEPLOY, tmp_path / "deploy", ignore=shutil.ignore_patterns("*.env"))
    return tmp_path / "deploy/compose"


@pytest.fixture
def services(folder):
    subprocess.run([folder / "make-passwords.sh"], check=True)
    (folder / "providers.env").write_text("OPENAI_API_KEY=a-simulated-key\n")
    done = config(folder)
    assert not done.stderr
    return json.loads(done.stdout)["services"]


def config(folder, code=0):
    no_engine = f"unix://{folder}/none"
    arguments = ("config", "--format=json")
    return run("docker-compose", *arguments, cwd=folder, code=code, DOCKER_HOST=no_engine)


def test_it_has_no_default_passwords(folder):
    assert "run make-passwords.sh" in config(folder, code=1).stderr


def test_passwords_are_private_and_never_replaced(folder, services):
    written = (folder / ".env").read_text()
    assert len({line.partition("=")[2] for line in written.split()}) == 6
    assert (folder / ".env").stat().st_mode & 0o077 == 0
    assert subprocess.run([folder / "make-passwords.sh"], capture_output=True).returncode
    assert (folder / ".env").read_text() == written


def test_ports_and_secrets_reach_no_further_than_they_must(services):
    assert {p["host_ip"] for s in services.values() for p in s.get("ports", ())} == {"127.0.0.1"}

    def holders(secret):
        return {name for name, s in services.items() if secret in s["environment"].values()}

    postgres, s3 = services["postgres"]["environment"], services["s3"]["environment"]
    assert holders("a-simulated-key") == {"worker"}
    assert holders(postgres["POSTGRES_PASSWORD"]) == {"postgres"}
    assert holders(postgres["OWNER_PASSWORD"]) == {"postgres", "migrate", "grants", "routes"}
    assert holders(s3["MINIO_ROOT_PASSWORD"]) == {"s3", "bucket"}


@pytest.mark.parametrize("name", ["worker", "serve"])
def test_a_stop_has_time_to_finish(services, name):
    period = re.fullmatch(r"(?:(\d+)m)?(\d+)s", services[name]["stop_grace_period"])
    minutes, seconds = map(int, period.groups(0))
    assert longest_stop(services[name]["command"]) < 60 * minutes + seconds


def mounts(service):
    return {v["target"]: v["source"] for v in service.get("volumes", ()) if v["type"] == "bind"}


def set_up_postgres(service, cluster):
    """As its image does, the first time."""
    env = service["environment"]
    psql(cluster.url(), "-c", f"CREATE DATABASE {env['POSTGRES_DB']}")
    for target, source in sorted(mounts(service).items()):
        assert Path(target).parent.name == "docker-entrypoint-initdb.d"
        psql(cluster.url(env["POSTGRES_DB"]), "--file", source, **env)


@contextmanager
def minio(service, folder):
    address = f"127.0.0.1:{free_port()}"
    command = [program("minio"), "server", "--quiet", "--address", address, folder / "data"]
    env = service["environment"] | {"HOME": str(folder), "MINIO_UPDATE": "off"}
    with subprocess.Popen(command, env=env, stdout=subprocess.DEVNULL) as process:
        try:
            url = f"http://{address}"
            wait_until_serving(process, f"{url}/minio/health/cluster")
            run_with_mc(service["healthcheck"]["test"][1:], folder, MC_HOST_local=url)
            yield url
        finally:
            process.kill()


def localised(service, places):
    """Its command and its environment, with this machine's paths and addresses."""

    def here(text):
        for there, place in (places | mounts(service)).items():
            text = text.replace(there, place)
        return text

    command = [*(service["entrypoint"] or ()), *(service["command"] or ())]
    return list(map(here, command)), {k: here(v) for k, v in service["environment"].items()}


def wait_until_healthy(service, daemon):
    form, python, *arguments = service["healthcheck"]["test"]
    assert (form, python) == ("CMD", "python") and str(daemon.stated_port) in arguments[-1]
    until(lambda: subprocess.call([sys.executable, *map(daemon.here, arguments)]) == 0)


def test_its_commands_bring_up_a_system_that_runs_a_job(
    folder, services, new_postgres, bare_cli, simulator
):
    routes = folder / "routes.toml"
    routes.write_text(simulated(routes.read_text(), simulator))
    set_up_postgres(services["postgres"], new_postgres)
    needs = {name: service.get("depends_on", ()) for name, service in services.items()}
    daemons = {}
    with minio(services["s3"], folder) as s3_url:
        database = new_postgres.url("orchestrator").partition("@")[2]
        places = {"postgres:5432/orchestrator": database, "http://s3:9000": s3_url}
        for name in TopologicalSorter(needs).static_order():
            command, env = localised(services[name], places)
            if name == "bucket":
                run_with_mc(command, folder, **env)
            elif name == "grants":
                run(*command, **env)
            elif name in ("migrate", "routes"):
                bare_cli(*command, **env)
            elif name not in ("postgres", "s3"):
                assert is_open_to_others(command)
                daemons[name] = Daemon(bare_cli, command, env)

        for name, daemon in daemons.items():
            wait_until_healthy(services[name], daemon)
        assert services["serve"]["ports"][0]["target"] == daemons["serve"].stated_port

        key = bare_cli("keys", "create", "--admin", **localised(services["serve"], places)[1])
        headers = {"authorization": f"Bearer {key.stdout.strip()}", "prefer": "wait=60"}
        with httpx.Client(base_url=daemons["serve"].url, headers=headers, timeout=90) as http:
            job = http.post("/v1/generations", json={"prompt": "a red fox"}).json()
            assert http.get(f"/v1/generations/{job['id']}/outputs/0").content[1:4] == b"PNG"
        daemons["worker"].process.signal(signal.SIGTERM)
        assert daemons["worker"].process.exit_code() == 0

    password = services["postgres"]["environment"]["BACKEND_PASSWORD"]
    enqueue = "SELECT orchestrator.enqueue('image', 'a fox')"
    psql(f"postgresql://orchestrator_backend@{database}", "-c", enqueue, PGPASSWORD=password)
