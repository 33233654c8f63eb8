"""Between the callers' images and the models' numbers."""

from typing import Any

import numpy
from PIL import Image

from orchestrator.domain.failure import Failure
from orchestrator.providers import sizes

Size = tuple[int, int]


def flatten(image: Image.Image) -> Image.Image:
    """On white. Merely dropping the alpha would show whatever colours it hid."""
    if image.mode != "RGBA":
        return image
    flat = Image.new("RGB", image.size, "white")
    flat.paste(image, mask=image)
    return flat


def resize(image: Image.Image, size: Size) -> Image.Image:
    return image if image.size == size else image.resize(size, Image.Resampling.LANCZOS)


def nearest(size: Size, pixels: int, step: int = 1, shortest: int = 1) -> Size:
    fitted = sizes.nearest_size(spell(size), step=step, shortest=shortest, pixels=pixels)
    return fitted["width"], fitted["height"]


def spell(size: Size) -> str:
    return f"{size[0]}x{size[1]}"


def from_array(values: Any) -> Image.Image | Failure:
    """From rows of pixels whose 1, 3 or 4 channels go from 0 to 1."""
    if not numpy.isfinite(values).all():
        message = "the model's output holds NaN or infinity; its dtype may be too narrow"
        return Failure("bad_output", message)
    pixels = (values.clip(0, 1) * 255).round().astype(numpy.uint8)
    return Image.fromarray(pixels[..., 0] if pixels.shape[-1] == 1 else pixels)
