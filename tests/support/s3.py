"""A real S3 server on loopback."""

import os
import shutil
import socket
import subprocess
import sys
import time
import warnings
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import httpx

USER, PASSWORD = "tester", "tester-password"


@dataclass
class S3Server:
    port: int
    is_real: bool

    @property
    def env(self):
        return {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{self.port}",
            "AWS_ACCESS_KEY_ID": USER,
            "AWS_SECRET_ACCESS_KEY": PASSWORD,
            "AWS_DEFAULT_REGION": "us-east-1",
        }


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextmanager
def s3_server(folder):
    port = free_port()
    minio = shutil.which("minio") or shutil.which("minio", path=Path(sys.prefix, "minio", "bin"))
    if minio:
        command = [minio, "server", "--quiet", "--address", f"127.0.0.1:{port}", folder]
        ready = "/minio/health/cluster"
    else:
        assert not os.environ.get("CI"), "CI needs a real S3 server: run `make s3`"
        warnings.warn("MinIO was not found, so moto stands in for S3", stacklevel=1)
        command, ready = [sys.executable, "-m", "moto.server", "-p", str(port)], "/"
    env = os.environ | {
        "MINIO_ROOT_USER": USER,
        "MINIO_ROOT_PASSWORD": PASSWORD,
        "MINIO_BROWSER": "off",
        "MINIO_UPDATE": "off",
    }
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(command, env=env, **quiet) as process:
        try:
            wait_until_serving(process, f"http://127.0.0.1:{port}{ready}")
            yield S3Server(port, is_real=bool(minio))
        finally:
            process.kill()


def wait_until_serving(process, url):
    while process.poll() is None:
        with suppress(httpx.TransportError):
            if httpx.get(url, trust_env=False).is_success:
                return
        time.sleep(0.05)
    raise RuntimeError(f"{process.args[0]} exited with {process.returncode}")
