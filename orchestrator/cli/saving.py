"""Writes outputs, and a manifest of them, into a folder."""

import csv
import io
import os
import re
from collections.abc import Collection, Mapping
from itertools import count
from pathlib import Path, PurePosixPath

from orchestrator.cli.output import inert
from orchestrator.client.client import Client
from orchestrator.domain.costs import total_of
from orchestrator.domain.errors import InvalidRequest
from orchestrator.domain.generation import Generation, plain_amount

_FILE_ENDINGS = (".png", ".jpg", ".jpeg", ".webp", ".gif", ".txt", ".csv")
_COLUMNS = ("line", "key", "id", "status", "prompt", "files", "text", "provider", "cost", "notes")
_ID_AND_STATUS = re.compile(r"([0-9a-f-]{36})\W+(?:queued|running|succeeded|failed|cancelled)\W")


def make_folder(folder: Path) -> Path:
    if folder.suffix.lower() in _FILE_ENDINGS and not folder.is_dir():
        raise InvalidRequest(f"--out names a folder, not a file such as {folder}")
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InvalidRequest(f"cannot make the folder {folder}: {error.strerror}") from None
    if not os.access(folder, os.W_OK):
        raise InvalidRequest(f"cannot write into {folder}")
    return folder


def save_outputs(
    client: Client, job: Generation, folder: Path, *, thumbnails: bool = False
) -> list[Path]:
    """Named by the job's id, so a file that is there already is this output, and is kept."""
    paths = []
    for number, output in enumerate(job.outputs, 1):
        endings = {PurePosixPath(output.key).suffix if output.key else ".txt": False}
        if thumbnails and output.thumbnail_key:
            endings[".thumb.webp"] = True
        for ending, thumbnail in endings.items():
            paths.append(folder / f"{job.id}-{number}{ending}")
            if not paths[-1].exists():
                _write(paths[-1], client.read(output, thumbnail=thumbnail))
    return paths


def write_manifest(
    folder: Path,
    jobs: Mapping[int, Generation],
    files: Mapping[str, list[Path]],
    keys: Mapping[int, str] = {},
    replaced_ids: Collection[str] = (),
) -> Path:
    """`jobs` and `keys` are by line of the input. `replaced_ids` are its jobs that were retried."""
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(_COLUMNS)
    for line, job in jobs.items():
        writer.writerow(
            [line, *map(inert, [keys.get(line, ""), *_cells(job, files.get(job.id, []))])]
        )
    path = _manifest_path(folder, {job.id for job in jobs.values()}.union(replaced_ids))
    # Without the byte order mark, Excel does not read a CSV file as UTF-8.
    _write(path, text.getvalue().encode("utf-8-sig"))
    return path


def _manifest_path(folder: Path, job_ids: set[str]) -> Path:
    """A rerun replaces its own manifest. Another batch's is all that names that batch's files."""
    paths = (folder / f"manifest{f'-{n}' if n > 1 else ''}.csv" for n in count(1))
    return next(p for p in paths if not p.exists() or _is_mostly_of(p, job_ids))


def _is_mostly_of(manifest: Path, job_ids: set[str]) -> bool:
    """Not wholly, since rows may have been mended or deleted."""
    listed = _ID_AND_STATUS.findall(manifest.read_text("latin-1"))
    return sum(job_id in job_ids for job_id in listed) >= max(len(listed) / 2, 1)


def _cells(job: Generation, files: list[Path]) -> list[str]:
    return [
        job.id,
        job.status,
        job.prompt,
        " ".join(path.name for path in files),
        "\n\n".join(output.text for output in job.outputs if output.text),
        job.attempts[-1].provider if job.attempts else "",
        _cost(job),
        "; ".join([str(job.error)] if job.error else job.warnings),
    ]


def _cost(job: Generation) -> str:
    """A plain number only where it is exact."""
    total = total_of(job.attempts)
    if total.unpriced:
        return f"at least {plain_amount(total.known)}" if total.known else "unknown"
    return ("" if total.cost == total.known else "about ") + plain_amount(total.cost)


def _write(path: Path, data: bytes) -> None:
    partial = path.with_name(f".{path.name}.partial")
    partial.write_bytes(data)
    partial.replace(path)
