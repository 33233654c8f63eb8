"""Finds the machine's own PostgreSQL programs."""

import re
import shutil
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from orchestrator.domain.errors import ConfigError

OLDEST_MAJOR = 15
_PACKAGED = (
    "usr/lib/postgresql/*/bin",  # Debian
    "usr/pgsql-*/bin",  # Red Hat
    "opt/homebrew/opt/postgresql*/bin",
    "usr/local/opt/postgresql*/bin",
    "home/linuxbrew/.linuxbrew/opt/postgresql*/bin",
    "Applications/Postgres.app/Contents/Versions/*/bin",
)


def find_binaries(major: int | None = None) -> Path:
    """The folder with `initdb` and `pg_ctl`: of that major version, or of any supported one."""
    for folder in _candidates():
        found = _major(folder)
        if found == major or (major is None and found >= OLDEST_MAJOR):
            return folder
    wanted = (
        f"PostgreSQL {major}, which made it," if major else f"PostgreSQL {OLDEST_MAJOR} or later"
    )
    raise ConfigError(
        f"the embedded database needs {wanted} on this machine (`apt install postgresql`, "
        "`brew install postgresql@17` or conda-forge's), or set ORCHESTRATOR_DATABASE_URL"
    )


def _candidates() -> Iterator[Path]:
    if on_path := shutil.which("initdb"):
        yield Path(on_path).resolve().parent
    yield Path(sys.prefix, "bin")
    yield Path(sys.prefix, "postgresql", "bin")  # Where `make` puts conda-forge's.
    for pattern in _PACKAGED:
        yield from sorted(Path("/").glob(pattern), reverse=True)


def _major(folder: Path) -> int:
    if not (folder / "postgres").is_file():
        return 0
    said = subprocess.run([folder / "postgres", "--version"], capture_output=True, text=True)
    match = re.search(r"\d+", said.stdout)
    return int(match[0]) if match else 0
