"""Where a job's objects live. No part of a key is text that a user chose."""

import hashlib

from orchestrator.domain.lease import Litter

EXTENSIONS = {"image/png": "png", "image/jpeg": "jpg", "image/webp": "webp", "image/gif": "gif"}


def input_key(owner: str, job_id: str, number: int, mime_type: str) -> str:
    return f"inputs/{_folder(owner, job_id)}/{number}.{EXTENSIONS[mime_type]}"


def mask_key(owner: str, job_id: str) -> str:
    return f"inputs/{_folder(owner, job_id)}/mask.png"


def output_keys(
    owner: str, job_id: str, token: str, attempt: int, number: int, mime_type: str
) -> tuple[str, str]:
    """The original's key and the thumbnail's. The token keeps a stale worker off the winner's."""
    stem = f"outputs/{_folder(owner, job_id)}/{token}/{attempt}-{number}"
    return f"{stem}.{EXTENSIONS[mime_type]}", f"{stem}.thumb.webp"


def folder_of(litter: Litter) -> str:
    job = _folder(litter.owner, litter.job)
    is_whole = litter.part in ("inputs", "outputs")
    return f"{litter.part}/{job}" if is_whole else f"outputs/{job}/{litter.part}"


def _folder(owner: str, job_id: str) -> str:
    return f"{hashlib.sha256(owner.encode()).hexdigest()[:32]}/{job_id}"
