"""The programs that check deploy/."""

import os
import shutil
import subprocess
import sys
from functools import cache
from pathlib import Path

import pytest
import yaml

from orchestrator.db.binaries import find_binaries

ROOT = Path(__file__).parents[2]
DEPLOY = ROOT / "deploy"


def program(name):
    if name == "psql":
        return find_binaries() / name
    found = shutil.which(name, path=Path(sys.prefix, name, "bin"))
    if name in ("minio", "systemd-analyze"):
        found = found or shutil.which(name)
    if not found:
        give_up = pytest.fail if os.environ.get("CI") else pytest.skip
        give_up(f"`make s3 deploy-tools` installs {name}")
    return found


def run(name, *arguments, code=0, cwd=None, **env):
    done = subprocess.run(
        [program(name), *arguments], cwd=cwd, env=os.environ | env, capture_output=True, text=True
    )
    assert done.returncode == code, done.stdout + done.stderr
    return done


def psql(url, *arguments, **env):
    return run("psql", "--no-psqlrc", "--set=ON_ERROR_STOP=1", *arguments, url, **env)


def run_with_mc(command, home, **env):
    path = f"{Path(program('mc')).parent}{os.pathsep}{os.environ['PATH']}"
    env |= {"PATH": path, "HOME": str(home), "MC_UPDATE": "off"}
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


@cache
def manifests(overlay):
    """By kind and name."""
    built = run("kubectl", "kustomize", DEPLOY / "kubernetes" / overlay, KUBECONFIG=os.devnull)
    return {(m["kind"], m["metadata"]["name"]): m for m in yaml.safe_load_all(built.stdout)}
