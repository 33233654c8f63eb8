"""Converts images between the forms that providers take and give."""

import asyncio
import io
from typing import Literal

import pybase64
from PIL import ExifTags, Image, ImageOps

from orchestrator.domain.failure import Failure
from orchestrator.providers.call import Call, InputImage

MaskStyle = Literal["white", "black", "transparent"]


def to_base64(image: InputImage) -> str:
    return pybase64.b64encode_as_string(image.data)


def data_uri(image: InputImage) -> str:
    return f"data:{image.mime_type};base64,{to_base64(image)}"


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
        return InputImage(to_png(upright), "image/png", *upright.size)


async def mask_for(call: Call, edits: MaskStyle = "white") -> InputImage:
    """The call's mask, for a provider that edits where it is white, black or transparent."""
    assert call.mask is not None
    data = call.mask if edits == "white" else await asyncio.to_thread(_restyled, call.mask, edits)
    return InputImage(data, "image/png", call.inputs[0].width, call.inputs[0].height)


def with_hole(image: InputImage, mask: bytes) -> InputImage:
    """The image, transparent where the mask is white."""
    with Image.open(io.BytesIO(image.data), formats=["PNG", "JPEG", "WEBP"]) as opened:
        holed = opened.convert("RGB")
    holed.putalpha(ImageOps.invert(open_mask(mask)))
    return InputImage(to_png(holed), "image/png", *holed.size)


def _restyled(mask: bytes, edits: MaskStyle) -> bytes:
    white = open_mask(mask)
    black = ImageOps.invert(white)
    # The transparent one stays white there too, for a reader that takes a colour channel.
    return to_png(black if edits == "black" else Image.merge("RGBA", [white, white, white, black]))


def open_mask(mask: bytes) -> Image.Image:
    with Image.open(io.BytesIO(mask), formats=["PNG"]) as opened:
        return opened.convert("L")


def to_png(image: Image.Image) -> bytes:
    buffer = io.BytesIO()
    image.save(buffer, "PNG", compress_level=1)
    return buffer.getvalue()
