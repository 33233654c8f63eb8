"""Images on their way into a model, and out of it."""

import io

from PIL import Image, ImageOps

from orchestrator.helpers.after_fork import safe_after_fork
from orchestrator.providers import media
from orchestrator.providers.local.wire import Pixels

_BANDS = {"L": 1, "LA": 2, "RGB": 3, "RGBA": 4}
_FILTER_UP = 32


def open_input(data: bytes) -> Image.Image:
    image = ImageOps.exif_transpose(Image.open(io.BytesIO(data), formats=["PNG", "JPEG", "WEBP"]))
    if image.mode.startswith("I"):  # Sixteen bits, which `convert` would clip to white.
        image = image.point(lambda value: value / 257)
    return image.convert("RGBA" if image.has_transparency_data else "RGB")


def to_pixels(image: Image.Image) -> Pixels | bytes:
    if image.mode in ("CMYK", "YCbCr", "HSV", "RGBX"):  # PNG has none of these.
        image = image.convert("RGB")
    if image.mode in _BANDS and image.width and image.height:
        return Pixels(*image.size, _BANDS[image.mode], image.tobytes())
    return media.to_png(image)  # Keeps a palette, or a depth map's sixteen bits.


@safe_after_fork
def to_png(pixels: Pixels) -> bytes:
    import pyvips  # Only in the worker. It takes a third of Pillow's time for a file as small.

    image = pyvips.Image.new_from_memory(
        pixels.data, pixels.width, pixels.height, pixels.bands, "uchar"
    ).copy(interpretation="srgb" if pixels.bands > 2 else "b-w")
    return bytes(image.pngsave_buffer(compression=2, filter=_FILTER_UP, keep=0))
