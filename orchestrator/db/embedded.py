"""The embedded database: a private PostgreSQL cluster, started on demand."""

import fcntl
import hashlib
import os
import pwd
import secrets
import shutil
import socket
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from orchestrator.db.binaries import find_binaries
from orchestrator.db.connection import conninfo_from_parts
from orchestrator.domain.errors import ConfigError, DatabaseError

PORT = 5432  # Only a part of the socket's name: nothing listens on the network.


class Cluster:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    @property
    def exists(self) -> bool:
        try:
            exists = (self.folder / "data").exists()
            # Not even root: it would leave objects and folders that the owner cannot write to.
            if not exists or (self.folder / "id").stat().st_uid == os.geteuid():
                return exists
        except PermissionError:
            pass
        raise ConfigError(f"the embedded database in {self.folder} belongs to another user")

    @property
    def socket_folder(self) -> Path:
        # Not in the home, whose path may be too long for a socket. The inode keeps a copy of
        # the home from finding the original's server.
        identity = f"{(self.folder / 'id').read_text()} {self.folder.stat().st_ino}"
        return Path("/tmp", f"orchestrator-{hashlib.sha256(identity.encode()).hexdigest()[:20]}")

    def url(self, database: str = "postgres") -> str:
        return f"postgresql://orchestrator@/{database}?host={self.socket_folder}&port={PORT}"

    def conninfo(self) -> str:
        return conninfo_from_parts(
            host=str(self.socket_folder), port=PORT, user="orchestrator", dbname="postgres"
        )

    def create(self) -> None:
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        with self._locked():
            if self.exists:
                return
            if os.geteuid() == 0:
                account = _unprivileged_account()
                os.chown(self.folder, account.pw_uid, account.pw_gid)
            (self.folder / "id").write_text(secrets.token_hex(16))
            # Made under another name, so that an interrupted run leaves no half of a cluster.
            shutil.rmtree(self.folder / "new", ignore_errors=True)
            self._run(
                "initdb",
                *("--pgdata={folder}/new", "--username=orchestrator", "--auth=trust"),
                *("--encoding=UTF8", "--locale=C"),
            )
            (self.folder / "new").rename(self.folder / "data")

    def start(self) -> None:
        with self._locked():
            if self._is_running():
                return
            self._make_socket_folder()
            options = f"-c listen_addresses='' -p {PORT} -k {self.socket_folder}"
            self._run(
                "pg_ctl",
                *("start", "--pgdata={folder}/data", "--log={folder}/server.log"),
                *("--wait", "--timeout=300", f"--options={options}"),
            )

    def stop(self, mode: str = "fast") -> bool:
        """Say whether it was running."""
        with self._locked():
            if not self._is_running():
                return False
            self._run("pg_ctl", "stop", "--pgdata={folder}/data", f"--mode={mode}", "--wait")
            shutil.rmtree(self.socket_folder, ignore_errors=True)
            return True

    def _is_running(self) -> bool:
        with socket.socket(socket.AF_UNIX) as probe:
            answered = probe.connect_ex(str(self.socket_folder / f".s.PGSQL.{PORT}")) == 0
        return answered and self._owns(self.socket_folder)

    def _owns(self, path: Path) -> bool:
        return path.lstat().st_uid == self.folder.stat().st_uid

    def _make_socket_folder(self) -> None:
        # Whoever can enter this folder is trusted by the server.
        with suppress(FileExistsError):
            self.socket_folder.mkdir(mode=0o700)
            os.chown(self.socket_folder, self.folder.stat().st_uid, -1)
        if not self._owns(self.socket_folder):
            raise ConfigError(f"{self.socket_folder} belongs to another user; remove it")

    @contextmanager
    def _opened(self) -> Iterator[int]:
        descriptor = os.open(self.folder, os.O_RDONLY)
        try:
            yield descriptor
        finally:
            os.close(descriptor)

    @contextmanager
    def _locked(self) -> Iterator[None]:
        with self._opened() as descriptor:
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            yield

    def _run(self, program: str, *arguments: str) -> None:
        version = self.folder / "data" / "PG_VERSION"
        binaries = find_binaries(int(version.read_text()) if version.exists() else None)
        with self._opened() as descriptor:
            # Through the descriptor, the server reaches its folder even under a parent that it
            # may not enter, and pg_ctl's shell command never sees the real path.
            folder = (
                f"/proc/self/fd/{descriptor}" if Path("/proc/self/fd").exists() else self.folder
            )
            done = subprocess.run(
                [binaries / program, *(a.format(folder=folder) for a in arguments)],
                cwd="/",
                # The server outlives this process, and needs none of its secrets.
                env={"PATH": os.defpath, "LC_ALL": "C"},
                pass_fds=[descriptor],
                start_new_session=True,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                text=True,
                **self._as_owner(),
            )
        if done.returncode != 0:
            cause = done.stderr.strip().partition("\n")[0]
            raise DatabaseError(f"the embedded database failed: {cause} (see {self.folder})")

    def _as_owner(self) -> dict[str, Any]:
        if os.geteuid() != 0:
            return {}
        owner = self.folder.stat()
        return {"user": owner.st_uid, "group": owner.st_gid, "extra_groups": []}


def _unprivileged_account() -> pwd.struct_passwd:
    """PostgreSQL refuses to run as root."""
    try:
        return pwd.getpwnam("postgres")
    except KeyError:
        return pwd.getpwnam("nobody")
