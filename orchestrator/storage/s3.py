"""A store in S3, or in anything that speaks its protocol."""

from collections.abc import Iterator
from contextlib import contextmanager

import boto3
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError

from orchestrator.domain.errors import ConfigError, StorageError
from orchestrator.storage.store import ObjectMissing, Store, checked_key

_CONFIG = Config(
    signature_version="s3v4",
    connect_timeout=5,
    read_timeout=30,
    max_pool_connections=64,
    retries={"mode": "standard", "total_max_attempts": 2},
    # Several S3-compatible servers reject the optional checksum trailers.
    request_checksum_calculation="when_required",
)


class S3Store(Store):
    def __init__(self, bucket: str, prefix: str) -> None:
        self._bucket = bucket
        self._prefix = f"{prefix}/" if prefix else ""
        try:
            self._s3 = boto3.Session().client("s3", config=_CONFIG)
        except (BotoCoreError, ValueError) as error:
            raise ConfigError(f"the AWS settings are not valid: {error}") from error

    def put(self, key: str, data: bytes, mime_type: str) -> None:
        with self._name(key) as name:
            self._s3.put_object(Bucket=self._bucket, Key=name, Body=data, ContentType=mime_type)

    def get(self, key: str) -> bytes:
        with self._name(key) as name:
            return self._s3.get_object(Bucket=self._bucket, Key=name)["Body"].read()

    def delete(self, key: str) -> None:
        with self._name(key) as name:
            self._s3.delete_object(Bucket=self._bucket, Key=name)

    def url(self, key: str, expires: int) -> str:
        with self._name(key) as name:
            params = {"Bucket": self._bucket, "Key": name}
            return self._s3.generate_presigned_url("get_object", params, ExpiresIn=expires)

    @contextmanager
    def _name(self, key: str) -> Iterator[str]:
        try:
            yield self._prefix + checked_key(key)
        except (BotoCoreError, ClientError) as error:
            if isinstance(error, ClientError) and error.response["Error"]["Code"] == "NoSuchKey":
                raise ObjectMissing(f"s3://{self._bucket} has no object {key}") from None
            raise StorageError(f"the store at s3://{self._bucket}: {error}") from error
