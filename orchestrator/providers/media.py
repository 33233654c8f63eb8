"""Converts images between the forms that providers take and give."""

import io
from collections.abc import Iterable
from math import log

import pybase64
from PIL import ExifTags, Image, ImageOps

from orchestrator.domain.failure import Failure
from orchestrator.providers.adapter import InputImage


def data_uri(image: InputImage) -> str:
    return f"data:{image.mime_type};base64,{pybase64.b64encode_as_string(image.data)}"


def from_base64(text: str) -> bytes:
    """Decode bare base64, or a data URI."""
    if text.startswith("data:"):
        text = text.partition(",")[2]
    try:
        # Only the strict form is vectorised. The lenient one takes wrapped or unpadded text.
        try:
            return pybase64.b64decode(text, validate=True)
        except ValueError:
            return pybase64.b64decode(text + "==")
    except ValueError:
        raise Failure("bad_output", "the image is not valid base64", billed="maybe") from None


def still_and_upright(image: InputImage) -> InputImage:
    """Turn a GIF, or a photo that is stored on its side, into the PNG that a viewer would show."""
    if image.mime_type not in ("image/gif", "image/jpeg"):
        return image
    with Image.open(io.BytesIO(image.data), formats=["GIF", "JPEG"]) as opened:
        if opened.format != "GIF" and opened.getexif().get(ExifTags.Base.Orientation, 1) == 1:
            return image
        upright = ImageOps.exif_transpose(opened)
        if upright.mode == "CMYK":
            upright = upright.convert("RGB")
            upright.info.pop("icc_profile", None)
        return InputImage(_png(upright), "image/png")


def transparent_mask(mask: bytes) -> bytes:
    """The mask for providers that edit where it is transparent."""
    with Image.open(io.BytesIO(mask), formats=["PNG"]) as white:
        converted = Image.new("RGBA", white.size)
        converted.putalpha(ImageOps.invert(white.convert("L")))
    return _png(converted)


def nearest_ratio(size: str, ratios: Iterable[str]) -> str:
    width, height = map(int, size.split("x"))

    def distance(ratio: str) -> float:
        across, down = map(int, ratio.split(":"))
        return abs(log(width * down / (height * across)))

    return min(ratios, key=distance)


def _png(image: Image.Image) -> bytes:
    buffer = io.BytesIO()
    image.save(buffer, "PNG", compress_level=1)
    return buffer.getvalue()
