"""A store in S3, or in anything that speaks its protocol."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import islice
from os.path import commonprefix

import boto3
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError

from orchestrator.domain import clock
from orchestrator.domain.errors import ConfigError, StorageError
from orchestrator.storage.s3_clock import TOLERANCE, StoreClock
from orchestrator.storage.store import ObjectMissing, Store, checked_key

PAGE = 1000  # S3's limit, for a listing and for a deletion.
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
        self._call = StoreClock(self._s3).call
        self._checked_at_offset = 0.0

    def put(self, key: str, data: bytes, mime_type: str) -> None:
        with self._name(key) as name:
            self._call(
                self._s3.put_object, Bucket=self._bucket, Key=name, Body=data, ContentType=mime_type
            )

    def get(self, key: str) -> bytes:
        with self._name(key) as name:
            return self._call(self._s3.get_object, Bucket=self._bucket, Key=name)["Body"].read()

    def delete(self, key: str) -> None:
        with self._name(key) as name:
            self._call(self._s3.delete_object, Bucket=self._bucket, Key=name)

    def delete_folders(self, folders: Iterable[str]) -> int:
        prefixes: list[str] = []
        for prefix in sorted(f"{self._prefix}{checked_key(folder)}/" for folder in folders):
            if not prefixes or not prefix.startswith(prefixes[-1]):
                prefixes.append(prefix)
        deleted, names = 0, self._names_below(prefixes)
        with self._errors():
            while page := list(islice(names, PAGE)):
                self._delete_all(page)
                deleted += len(page)
        return deleted

    def url(self, key: str, expires: int) -> str:
        self._check_clock()
        with self._name(key) as name:
            params = {"Bucket": self._bucket, "Key": name}
            return self._s3.generate_presigned_url("get_object", params, ExpiresIn=expires)

    def _check_clock(self) -> None:
        """Signing a link asks the store nothing. So where the database's clock casts doubt on
        ours, fetch a refusal, for its date."""
        if abs((offset := clock.offset()) - self._checked_at_offset) > TOLERANCE:
            with suppress(StorageError):
                self.get("probe-of-the-clock")
            self._checked_at_offset = offset

    def _names_below(self, prefixes: list[str]) -> Iterator[str]:
        """Folders that lie close together share a listing. It skips the gaps between the others."""
        first, last_name, size = 0, "", 50
        while first < len(prefixes):
            page = self._call(
                self._s3.list_objects_v2,
                Bucket=self._bucket,
                Prefix=commonprefix([prefixes[first], prefixes[-1]]),  # noqa: RUF071 (they are keys)
                StartAfter=max(last_name, prefixes[first]),
                MaxKeys=size,
            )
            names = [entry["Key"] for entry in page.get("Contents", ())]
            wanted = [name for name in names if _is_below(name, prefixes)]
            yield from wanted
            if not page["IsTruncated"] or not names:
                return
            last_name, size = names[-1], min(max(len(wanted) * 4, 10), PAGE)
            first = bisect_left(prefixes, last_name) - _is_below(last_name, prefixes)

    def _delete_all(self, names: list[str]) -> None:
        answer = self._call(
            self._s3.delete_objects,
            Bucket=self._bucket,
            Delete={"Objects": [{"Key": name} for name in names], "Quiet": True},
        )
        for error in answer.get("Errors", ()):
            raise StorageError(f"s3://{self._bucket} kept {error['Key']}: {error['Message']}")

    @contextmanager
    def _name(self, key: str) -> Iterator[str]:
        with self._errors(key):
            yield self._prefix + checked_key(key)

    @contextmanager
    def _errors(self, key: str = "") -> Iterator[None]:
        try:
            yield
        except (BotoCoreError, ClientError) as error:
            if isinstance(error, ClientError) and error.response["Error"]["Code"] == "NoSuchKey":
                raise ObjectMissing(f"s3://{self._bucket} has no object {key}") from None
            raise StorageError(f"the store at s3://{self._bucket}: {error}") from error


def _is_below(name: str, prefixes: list[str]) -> bool:
    return name.startswith(prefixes[max(bisect_right(prefixes, name) - 1, 0)])
