"""Inputs that cost little to make, and very much to read."""

import struct
import zlib
from functools import cache, reduce

from PIL import Image

from tests.support.samples import encode, picture

MB = 10**6


def nested(depth):
    return reduce(lambda inner, _: {"a": inner}, range(depth), 1)


def doubled(times):
    """A few lists in memory, but terabytes as JSON."""
    return reduce(lambda inner, _: [inner, inner], range(times), "x" * 1000)


def deflated_zeros(megabytes):
    """A deflate stream with no end. A full flush makes each megabyte's block the same."""
    squeezer = zlib.compressobj(wbits=-15)
    return (squeezer.compress(bytes(MB)) + squeezer.flush(zlib.Z_FULL_FLUSH)) * megabytes


@cache
def bomb(format):
    """An image that takes a gigabyte or more once it is decoded."""
    return {"png": _png, "gif": _gif, "jpeg": _jpeg, "webp": _webp}[format]()


def _png():
    def chunk(body):
        return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))

    header = b"IHDR" + struct.pack(">IIBBBBB", 30_000, 30_000, 8, 2, 0, 0, 1)  # Interlaced.
    pixels = b"IDATx\x9c" + deflated_zeros(2800)
    return b"\x89PNG\r\n\x1a\n" + b"".join(map(chunk, (header, pixels, b"IEND")))


def _gif():
    return picture(format="GIF").replace(
        struct.pack("<HH", 64, 48), struct.pack("<HH", *[30_000] * 2)
    )


def _jpeg():
    small = encode(Image.new("RGB", (64, 48)), "JPEG", progressive=True)
    return small.replace(struct.pack(">BHH", 8, 48, 64), struct.pack(">BHH", 8, *[30_000] * 2), 1)


def _webp():
    """An animation, whose canvas is far larger than its frames."""
    frames = [Image.new("RGB", (64, 48), colour) for colour in ("red", "blue")]
    small = encode(frames[0], "WEBP", save_all=True, append_images=frames[1:])
    return small[:24] + (16_000).to_bytes(3, "little") * 2 + small[30:]


def write_files(folder):
    for format in ("png", "gif", "jpeg", "webp"):
        (folder / f"bomb.{format}").write_bytes(bomb(format))
    (folder / "small.png").write_bytes(picture())
    with (folder / "sparse").open("wb") as file:
        file.truncate(8000 * MB)
