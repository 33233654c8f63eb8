"""Checks images, and makes their thumbnails."""

import hashlib
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import pyvips

from orchestrator.domain.generation import ImageInfo
from orchestrator.domain.request import MAX_IMAGE_BYTES, MAX_IMAGE_PIXELS
from orchestrator.helpers.after_fork import safe_after_fork
from orchestrator.storage.quick_png import QuickPng

THUMBNAIL_EDGE = 256
# libvips reads many more formats. Only these four ever reach it.
_SIGNATURES = {
    "image/png": rb"\x89PNG\r\n\x1a\n",
    "image/jpeg": rb"\xff\xd8\xff",
    "image/webp": rb"RIFF....WEBP",
    "image/gif": rb"GIF8[79]a",
}
_QUARTER_TURNS = range(5, 9)  # Values of the EXIF orientation.

# No image comes twice, so the cache would only keep the last hundred in memory.
pyvips.cache_set_max(0)


class BadImage(ValueError):
    """The message completes the sentence "The image ..."."""


def identify(data: bytes) -> ImageInfo:
    """Read the header alone, and refuse what would be too large to decode."""
    if len(data) > MAX_IMAGE_BYTES:
        raise BadImage(f"is larger than {MAX_IMAGE_BYTES // 1_000_000} MB")
    mime_type = next((m for m, start in _SIGNATURES.items() if re.match(start, data, re.S)), None)
    if mime_type is None:
        raise BadImage("is not a PNG, JPEG, WebP or GIF")
    with _decoding():
        header = pyvips.Image.new_from_buffer(data, "", access="sequential")
    width, height = header.width, header.height
    if width * height > MAX_IMAGE_PIXELS:
        raise BadImage(f"is {width}x{height}, over {MAX_IMAGE_PIXELS // 1_000_000} megapixels")
    if header.get_typeof("orientation") and header.get("orientation") in _QUARTER_TURNS:
        width, height = height, width
    return ImageInfo(
        mime_type=mime_type,
        width=width,
        height=height,
        size_bytes=len(data),
        sha256=hashlib.sha256(data).hexdigest(),
    )


@safe_after_fork
def decode(data: bytes, quick: QuickPng | None = None) -> tuple[ImageInfo, bytes]:
    """Prove that the image decodes. Returns what it is, and its WebP thumbnail."""
    info = identify(data)
    with _decoding():
        small = _shrink(data, info, quick).copy_memory()
        # Metadata is dropped: it may hold a location or a prompt.
        return info, _as_srgb(small).webpsave_buffer(Q=80, effort=1, keep=0)


@safe_after_fork
def plain_mask(data: bytes, image: ImageInfo) -> bytes:
    """The mask as a black and white PNG, where white is the area of `image` to edit."""
    info = identify(data)
    if (info.width, info.height) != (image.width, image.height):
        raise BadImage(
            f"is {info.width}x{info.height}, but the first input is {image.width}x{image.height}"
        )
    with _decoding():
        mask = _as_srgb(pyvips.Image.new_from_buffer(data, "", fail_on="error").autorot())
        if mask.hasalpha() and mask[3].min() < 128:
            mask = mask.flatten()
            # Other tools edit what is transparent. Read by our rule, such a mask is inside out.
            if ((mask[0] - mask[2]).abs() > 16).bandor().avg() > 8:
                raise BadImage(
                    "has colours and transparency; paint the area to edit white on black"
                )
        white = mask[:3].colourspace("b-w") >= 128
        if white.max() == 0:
            raise BadImage("has no white; paint the area to edit white on black")
        return bytes(white.pngsave_buffer(bitdepth=1, keep=0))


@safe_after_fork
def white_where_transparent(data: bytes) -> bytes:
    """Our mask for one of OpenAI's, which edits what is transparent."""
    identify(data)
    with _decoding():
        mask = _as_srgb(pyvips.Image.new_from_buffer(data, "", fail_on="error").autorot())
        if not mask.hasalpha() or mask[3].min() >= 128:
            raise BadImage("has no transparent area, which is what marks the part to edit")
        return bytes((mask[3] < 128).copy(interpretation="b-w").pngsave_buffer(bitdepth=1, keep=0))


def _shrink(data: bytes, info: ImageInfo, quick: QuickPng | None) -> Any:
    is_png = info.mime_type == "image/png"
    if quick and is_png and (smaller := quick.shrink(data, THUMBNAIL_EDGE)) is not None:
        return smaller.thumbnail_image(THUMBNAIL_EDGE, size="down")
    if info.mime_type == "image/jpeg":
        return _small_jpeg(data, info).thumbnail_image(THUMBNAIL_EDGE, size="down")
    return pyvips.Image.thumbnail_buffer(
        data, THUMBNAIL_EDGE, size="down", option_string="fail_on=error"
    )


def _small_jpeg(data: bytes, info: ImageInfo) -> Any:
    """The decoder's own scaling is good enough to go all the way, which libvips does not ask."""
    factors = (n for n in (8, 4, 2) if max(info.width, info.height) >= n * THUMBNAIL_EDGE)
    shrink = next((n for n in factors if n <= min(info.width, info.height)), 1)
    image = pyvips.Image.new_from_buffer(
        data, "", access="sequential", fail_on="error", shrink=shrink
    )
    if image.interpretation != "cmyk" or image.get_typeof("icc-profile-data"):
        return image
    # Converted as browsers do it. libvips would assume a printing press, and look dull.
    light = image.invert()
    return (light[:3] * light[3] / 255).cast("uchar").copy(interpretation="srgb")


def _as_srgb(image: Any) -> Any:
    if image.get_typeof("icc-profile-data"):
        try:
            return image.icc_transform("srgb", depth=8)
        except pyvips.Error:
            pass  # Browsers too show an image with a broken profile as if it had none.
    return image.colourspace("srgb")


@contextmanager
def _decoding() -> Iterator[None]:
    try:
        yield
    except pyvips.Error as error:
        raise BadImage("is damaged or cut short") from error
