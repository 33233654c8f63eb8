"""From a storage URL to a store."""

import re
from pathlib import Path
from urllib.parse import unquote

from orchestrator.domain.errors import ConfigError
from orchestrator.storage.directory import DirectoryStore
from orchestrator.storage.store import Store


def normalise_url(url: str) -> str:
    """One spelling for each place, so that processes can compare theirs."""
    if re.fullmatch(r"s3://[\w.-]+(/[^?]*)?", url):
        return url.rstrip("/")
    if url.startswith("file:///"):
        url = unquote(url.removeprefix("file://"))
    elif re.match(r"\w+:/", url):
        raise ConfigError(
            "the storage URL must be s3://bucket/prefix or a directory; an S3 endpoint and "
            "credentials go in AWS_ENDPOINT_URL and the other AWS_* variables"
        )
    return str(Path(url).expanduser().resolve())


def open_store(url: str) -> Store:
    if url.startswith("s3://"):
        from orchestrator.storage.s3 import S3Store  # boto3 is slow to import.

        bucket, _, prefix = url.removeprefix("s3://").partition("/")
        return S3Store(bucket, prefix)
    return DirectoryStore(Path(url))
