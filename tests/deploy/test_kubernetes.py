"""deploy/kubernetes. With no cluster, each container's command runs as a plain process."""

import re
from datetime import timedelta

import kubernetes_validate
import pytest

from orchestrator import Client
from orchestrator.client.admin import parse_routes
from orchestrator.testing import Gate, Reply
from orchestrator.worker.options import DEFAULT_CONCURRENCY
from tests.deploy.rehearsal import Daemon, is_open_to_others, longest_stop, simulated
from tests.deploy.tools import DEPLOY, ROOT, manifests, psql, run
from tests.support.samples import routes

OLDEST_KUBERNETES = "1.30"
PROBES = {"startupProbe": "/healthz", "livenessProbe": "/healthz", "readinessProbe": "/readyz"}


def pods(*kinds):
    found = manifests("gpu").items()
    return {name: m["spec"]["template"]["spec"] for (kind, name), m in found if kind in kinds}


def containers(pod):
    return [*pod.get("initContainers", ()), *pod["containers"]]


def mounted_at(container):
    return {mount["mountPath"]: mount["name"] for mount in container.get("volumeMounts", ())}


@pytest.mark.parametrize("overlay", ["base", "scaled", "gpu"])
def test_each_overlay_builds_and_fits_the_schemas_of_kubernetes(overlay):
    for (kind, name), manifest in manifests(overlay).items():
        assert manifest["metadata"]["namespace"] == "orchestrator"
        if name.startswith("orchestrator-routes"):
            assert parse_routes(manifest["data"]["routes.toml"], DEPLOY).routes
        if not manifest["apiVersion"].startswith("keda.sh/"):
            kubernetes_validate.validate(manifest, OLDEST_KUBERNETES, strict=True)
        elif kind == "ScaledObject":
            spec = manifest["spec"]
            target = manifests(overlay)["Deployment", spec["scaleTargetRef"]["name"]]
            assert "replicas" not in target["spec"]
            login = spec["triggers"][0]["authenticationRef"]["name"]
            assert ("TriggerAuthentication", login) in manifests(overlay)


def test_no_container_is_root_or_can_change_its_image():
    for pod in pods("Deployment", "Job").values():
        assert pod["securityContext"]["runAsNonRoot"]
        for container in containers(pod):
            assert container["securityContext"]["readOnlyRootFilesystem"]


def test_each_daemon_can_write_temporary_files_and_has_time_to_stop():
    for pod in pods("Deployment").values():
        [container] = pod["containers"]
        env = {entry["name"]: entry["value"] for entry in container["env"]}
        assert {"name": mounted_at(container)[env["TMPDIR"]], "emptyDir": {}} in pod["volumes"]
        pause = (
            container["lifecycle"]["preStop"]["sleep"]["seconds"] if "lifecycle" in container else 0
        )
        assert pause + longest_stop(container["args"]) < pod["terminationGracePeriodSeconds"]


class Node:
    """Gives a container its environment and its volumes, as a kubelet would."""

    def __init__(self, folder, secrets, simulator):
        self._folder, self._secrets, self._simulator = folder, secrets, simulator

    def prepare(self, pod, container):
        paths = {at: self._volume(pod, name) for at, name in mounted_at(container).items()}
        env = {}
        for source in container["envFrom"]:
            env |= self._values(source)
        env |= {entry["name"]: paths[entry["value"]] for entry in container.get("env", ())}
        env |= {"ORCHESTRATOR_STORAGE_URL": str(self._folder / "objects"), "PYTHONPATH": str(ROOT)}

        def here(text):
            text = re.sub(r"^/\w+", lambda folder: paths[folder[0]], text)
            return re.sub(r"\$\((\w+)\)", lambda name: env[name[1]], text)

        return list(map(here, [*container.get("command", ()), *container["args"]])), env

    def _values(self, source):
        if secret := source.get("secretRef"):
            return {} if secret.get("optional") else self._secrets[secret["name"]]
        return manifests("gpu")["ConfigMap", source["configMapRef"]["name"]]["data"]

    def _volume(self, pod, name):
        [volume] = (volume for volume in pod["volumes"] if volume["name"] == name)
        (self._folder / name).mkdir(exist_ok=True)
        files = self._values({"configMapRef": volume["configMap"]}) if "configMap" in volume else {}
        for file, text in files.items():
            (self._folder / name / file).write_text(simulated(text, self._simulator))
        return str(self._folder / name)


def login_of(role, cluster):
    return {
        "ORCHESTRATOR_DATABASE_URL": cluster.url("app").replace("orchestrator@", f"{role}@"),
        "PGPASSWORD": f"of-{role}",
    }


def set_up_as_no_superuser(cluster):
    psql(cluster.url(), "-c", "CREATE ROLE managed LOGIN CREATEROLE PASSWORD 'of-managed'")
    psql(cluster.url(), "-c", "CREATE DATABASE app OWNER managed")
    url, password = login_of("managed", cluster).values()
    psql(url, "--file", DEPLOY / "postgres/roles.sql", PGPASSWORD=password)
    for role in ("orchestrator_owner", "orchestrator_worker"):
        psql(url, "-c", f"ALTER ROLE {role} PASSWORD 'of-{role}'", PGPASSWORD=password)


def test_its_containers_bring_up_a_system_that_runs_jobs(
    new_postgres, bare_cli, simulator, tmp_path
):
    set_up_as_no_superuser(new_postgres)
    secrets = {
        "orchestrator-owner": login_of("orchestrator_owner", new_postgres),
        "orchestrator-worker": login_of("orchestrator_worker", new_postgres),
        "orchestrator-providers": {"OPENAI_API_KEY": "a-simulated-key"},
    }
    node = Node(tmp_path, secrets, simulator)
    [job] = pods("Job").values()
    for container in containers(job):
        command, env = node.prepare(job, container)
        (run if "command" in container else bare_cli)(*command, **env)

    for pod in pods("Deployment").values():
        [container] = pod["containers"]
        assert is_open_to_others(container["args"])
        daemon = Daemon(bare_cli, *node.prepare(pod, container))
        ports = {port["name"]: port["containerPort"] for port in container["ports"]}
        for probe, path in PROBES.items():
            asks = container[probe]["httpGet"]
            assert (asks["path"], ports[asks["port"]]) == (path, daemon.stated_port)
            daemon.wait_for(asks["path"])

    with Client(new_postgres.url("app"), str(tmp_path / "objects")) as client:
        jobs = [client.enqueue("a fox 7", route=route) for route in ("image", "gpu-image")]
        assert [job.status for job in client.wait_many(jobs, 60)] == ["succeeded"] * 2


def scaler(name):
    spec = manifests("gpu")["ScaledObject", name]["spec"]
    return spec["minReplicaCount"], spec["triggers"][0]["metadata"]


def test_one_worker_always_stays_and_a_full_one_asks_for_another():
    least, trigger = scaler("orchestrator-worker")
    # An autoscaler ignores the first tenth above its target.
    assert least >= 1 and 1.1 * float(trigger["targetQueryValue"]) < DEFAULT_CONCURRENCY


def test_kedas_queries_count_the_work_that_more_workers_could_do(installed):
    sandbox, monitor = installed.sandbox, installed.connect("monitor")

    def demand():
        queries = (scaler(f"orchestrator-{name}")[1]["query"] for name in ("worker", "gpu"))
        return [monitor.execute(query).fetchone()[0] for query in queries]

    def enqueue(count, **options):
        sandbox.client.enqueue_many([{"prompt": "a", **options}] * count)

    assert demand() == [0, 0]  # The GPU's route does not exist yet.
    sandbox.apply(routes("p", p="max_concurrency = 3").replace("routes.main", "routes.gpu-image"))
    enqueue(50, start_at=timedelta(days=1))
    assert demand() == [0, 0]
    sandbox.client.cancel_many(route="gpu-image")

    enqueue(5)
    assert demand() == [0, 1]
    provider = sandbox.simulator.provider("p")
    provider.always(Reply(gate=Gate()))
    with sandbox.working():
        provider.wait_for_calls(3)
        assert demand() == [3 + 2, 3 + 2]
        enqueue(1000)
        assert demand() == [3 + 3, 3 + 31]
