"""The input images and the mask of one request."""

import io
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from orchestrator.domain.errors import InvalidRequest
from orchestrator.domain.generation import ImageInfo
from orchestrator.domain.request import MAX_IMAGE_BYTES, MAX_INPUTS, ImageSource
from orchestrator.storage import images, keys
from orchestrator.storage.store import Store


class Inputs:
    """Checks the images when it is made. Files are read again to upload them, so that a batch of
    thousands holds one at a time in memory."""

    def __init__(self, inputs: Any, mask: ImageSource | None, seen: dict[Path, ImageInfo]) -> None:
        if isinstance(inputs, str | bytes) or not isinstance(inputs, Sequence):
            raise InvalidRequest("inputs must be a list of images")
        if not inputs:
            raise InvalidRequest("a mask needs an input image")
        if len(inputs) > MAX_INPUTS:
            raise InvalidRequest(f"a job takes at most {MAX_INPUTS} inputs, not {len(inputs)}")
        self.uploaded: list[str] = []
        self._sources: list[bytes | Path] = []
        self.infos: list[ImageInfo] = []
        for number, given in enumerate(inputs, 1):
            self._sources.append(_rereadable(given))
            self.infos.append(_check(self._sources[-1], number, seen))
        self._mask: bytes | None = None
        self.mask_info: ImageInfo | None = None
        if mask is not None:
            source = _rereadable(mask)
            with _named("the mask", source):
                self._mask = images.plain_mask(_read(source), self.infos[0])
            self.mask_info = images.identify(self._mask)

    def upload(self, store: Store, owner: str, job_id: str) -> None:
        for number, (source, info) in enumerate(zip(self._sources, self.infos, strict=True), 1):
            with _named(f"input {number}", source):
                data = _read(source)
                if isinstance(source, Path) and images.identify(data) != info:
                    raise images.BadImage("changed while it was being enqueued")
            self._put(store, keys.input_key(owner, job_id, number, info.mime_type), data, info)
        if self._mask and self.mask_info:
            self._put(store, keys.mask_key(owner, job_id), self._mask, self.mask_info)

    def _put(self, store: Store, key: str, data: bytes, info: ImageInfo) -> None:
        store.put(key, data, info.mime_type)
        self.uploaded.append(key)


def _rereadable(source: Any) -> bytes | Path:
    if isinstance(source, str | os.PathLike):
        path = Path(source)
        if os.path.isfile(path):  # noqa: PTH113 (Path.is_file raises on a name that is too long)
            return path
        with _named("the image", path):
            return _read(path)  # A pipe can be read only once.
    if hasattr(source, "read") and not isinstance(source, io.TextIOBase):
        with suppress(AttributeError, OSError):
            source.seek(0)  # It may just have been written, or checked.
        source = source.read(MAX_IMAGE_BYTES + 1)
    if not isinstance(source, bytes | bytearray | memoryview):
        raise InvalidRequest("an image must be bytes, a path or a file opened in binary mode")
    return bytes(source[: MAX_IMAGE_BYTES + 1])


def _check(source: bytes | Path, number: int, seen: dict[Path, ImageInfo]) -> ImageInfo:
    if isinstance(source, Path) and source in seen:
        return seen[source]
    with _named(f"input {number}", source):
        info, _ = images.decode(_read(source))
    if isinstance(source, Path):
        seen[source] = info
    return info


def _read(source: bytes | Path) -> bytes:
    if isinstance(source, bytes):
        return source
    with source.open("rb") as file:
        return file.read(MAX_IMAGE_BYTES + 1)


@contextmanager
def _named(role: str, source: bytes | Path) -> Iterator[None]:
    name = f"{role} ({str(source)[:200]})" if isinstance(source, Path) else role
    try:
        yield
    except images.BadImage as problem:
        raise InvalidRequest(f"{name} {problem}") from None
    except (OSError, ValueError) as error:
        raise InvalidRequest(
            f"{name} cannot be read: {getattr(error, 'strerror', error)}"
        ) from None
