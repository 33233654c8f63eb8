"""A real PgBouncer in transaction mode, with a small pool and otherwise its default settings."""

import os
import pwd
import socket
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

from psycopg.conninfo import conninfo_to_dict

from tests.environments import programs
from tests.support.processes import until
from tests.support.s3 import free_port

POOL_SIZE = 3
SETTINGS = """
[databases]
{dbname} = host={host} port={port} user={user}
[pgbouncer]
listen_addr = 127.0.0.1
listen_port = {listen_port}
unix_socket_dir =
auth_type = any
pool_mode = {mode}
default_pool_size = {size}
"""


@contextmanager
def pgbouncer(database_url, mode="transaction", size=POOL_SIZE):
    """Gives the URL of that database through it."""
    program, direct, port = programs.pgbouncer(), conninfo_to_dict(database_url), free_port()
    with tempfile.NamedTemporaryFile("w", suffix=".ini") as file:
        file.write(SETTINGS.format(**direct, listen_port=port, mode=mode, size=size))
        file.flush()
        # It refuses to run as root, and only the server's user can reach the server's socket.
        user = pwd.getpwuid(Path(direct["host"]).stat().st_uid)
        os.chown(file.name, user.pw_uid, -1)
        become = ["--user", user.pw_name] if os.geteuid() == 0 else []
        with subprocess.Popen([program, *become, file.name]) as process:
            try:
                until(lambda: process.poll() is not None or _listens(port))
                assert process.poll() is None
                yield f"postgresql://{direct['user']}@127.0.0.1:{port}/{direct['dbname']}"
            finally:
                process.kill()


def _listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
