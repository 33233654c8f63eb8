"""A real nginx that ends TLS, with the manual's own configuration."""

import os
import re
import shutil
import socket
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.support.processes import until
from tests.support.s3 import free_port

MANUAL = Path(__file__).parents[2] / "docs/peers.md"
TEMPORARY = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")


@contextmanager
def nginx(folder, ports):
    """Gives its port, and the certificate to trust."""
    own = Path(sys.prefix, "nginx", "sbin")
    if not (program := shutil.which("nginx") or shutil.which("nginx", path=own)):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("`make nginx` installs nginx")
    port, certificate = free_port(), _certificate(folder)
    [block] = re.findall(r"```nginx\n(.*?)```", MANUAL.read_text(), re.DOTALL)
    block = block.replace("listen 443", f"listen 127.0.0.1:{port}").replace("/etc/ssl", str(folder))
    for shown, real in zip(("8000", "8001"), ports, strict=True):
        block = block.replace(f"127.0.0.1:{shown} ", f"127.0.0.1:{real} ")
    paths = " ".join(f"{name}_temp_path {folder};" for name in TEMPORARY)
    user = "user root;" if os.geteuid() == 0 else ""  # Its default group may not exist.
    (folder / "nginx.conf").write_text(
        f"{user} "
        f"daemon off; master_process off; pid {folder}/pid; error_log stderr crit; events {{}}\n"
        f"http {{ access_log off; {paths}\n{block} }}"
    )
    with subprocess.Popen([program, "-c", folder / "nginx.conf", "-e", "stderr"]) as process:
        try:
            until(lambda: process.poll() is not None or _listens(port))
            assert process.poll() is None
            yield port, certificate
        finally:
            process.kill()


def _certificate(folder):
    command = (
        "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -subj /CN=test"
    )
    files = ["-keyout", folder / "orchestrator.key", "-out", folder / "orchestrator.pem"]
    subprocess.run(
        [*command.split(), "-addext", "subjectAltName=IP:127.0.0.1", *files],
        check=True,
        capture_output=True,
    )
    return files[-1]


def _listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
