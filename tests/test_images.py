"""Thumbnails look like their originals, and what is not a sound image is refused."""

import struct
import zlib

import pytest
import pyvips
from PIL import Image, ImageChops, ImageStat, PngImagePlugin

from orchestrator.storage.images import BadImage, decode, identify, plain_mask
from tests.support.samples import encode, left_half_mask, opened, picture

COLOURS = [(200, 40, 40), (40, 160, 60), (50, 70, 190), (128, 128, 128)]


def quarters(size=(600, 400)):
    image = Image.new("RGB", (2, 2))
    image.putdata(COLOURS)
    return image.resize(size, Image.Resampling.NEAREST)


def see_through(image):
    image = image.convert("RGBA")
    image.paste((0, 255, 0, 0), (0, 0, image.width // 2, image.height // 2))
    return image


def in_vips(image):
    return pyvips.Image.new_from_buffer(encode(image), "")


def sixteen_bit(image, space):
    return in_vips(image).colourspace(space).pngsave_buffer(bitdepth=16)


def rotated(format):
    exif = Image.Exif()
    exif[0x0112] = 6
    return encode(quarters().rotate(90, expand=True), format, exif=exif)


def animated(format):
    return encode(quarters(), format, save_all=True, append_images=[Image.new("RGB", (600, 400))])


def with_long_comments():
    info = PngImagePlugin.PngInfo()
    info.add_text("workflow", "x" * 5_000_000, zip=True)
    for number in range(100):
        info.add_text(f"note {number}", "text")
    return encode(quarters(), pnginfo=info)


def colour_keyed():
    return encode(quarters(), transparency=COLOURS[0])


GREY, CLEAR = quarters().convert("L"), see_through(quarters())
CASES = {
    "png": (lambda: encode(quarters()), quarters()),
    "png, palette": (lambda: encode(quarters().quantize(4), bits=2), quarters()),
    "png, palette and alpha": (lambda: encode(CLEAR.quantize(4)), CLEAR),
    "png, colour key": (colour_keyed, CLEAR),
    "png, alpha": (lambda: encode(CLEAR), CLEAR),
    "png, grey": (lambda: encode(GREY), GREY),
    "png, grey and alpha": (lambda: encode(CLEAR.convert("LA")), CLEAR.convert("LA")),
    "png, 1 bit": (lambda: encode(GREY.convert("1", dither=0)), GREY.convert("1", dither=0)),
    "png, 16 bits": (lambda: sixteen_bit(quarters(), "rgb16"), quarters()),
    "png, 16 bits and alpha": (lambda: sixteen_bit(CLEAR, "rgb16"), CLEAR),
    "png, 16 bits of grey": (lambda: sixteen_bit(GREY, "grey16"), GREY),
    "png, interlaced": (lambda: in_vips(quarters()).pngsave_buffer(interlace=True), quarters()),
    "png, animated": (lambda: animated("PNG"), quarters()),
    "png, long comments": (with_long_comments, quarters()),
    "png, rotated": (lambda: rotated("PNG"), quarters()),
    "png, broken profile": (lambda: encode(quarters(), icc_profile=b"junk" * 99), quarters()),
    "png, display p3": (
        lambda: in_vips(quarters()).icc_transform("p3").pngsave_buffer(),
        quarters(),
    ),
    "jpeg": (lambda: encode(quarters(), "JPEG"), quarters()),
    "jpeg, progressive": (lambda: encode(quarters(), "JPEG", progressive=True), quarters()),
    "jpeg, grey": (lambda: encode(GREY, "JPEG"), GREY),
    "jpeg, rotated": (lambda: rotated("JPEG"), quarters()),
    "jpeg, trailing bytes": (lambda: encode(quarters(), "JPEG") + b"more" * 99, quarters()),
    "jpeg, cmyk profile": (
        lambda: in_vips(quarters()).icc_transform("cmyk").jpegsave_buffer(),
        quarters(),
    ),
    "jpeg, bare cmyk": (lambda: encode(quarters().convert("CMYK"), "JPEG"), quarters()),
    "webp": (lambda: encode(quarters(), "WEBP"), quarters()),
    "webp, alpha": (lambda: encode(CLEAR, "WEBP", lossless=True), CLEAR),
    "webp, animated": (lambda: animated("WEBP"), quarters()),
    "webp, rotated": (lambda: rotated("WEBP"), quarters()),
    "gif": (lambda: encode(quarters(), "GIF"), quarters()),
    "gif, transparent": (lambda: encode(CLEAR, "GIF"), CLEAR),
    "gif, animated": (lambda: animated("GIF"), quarters()),
}


def on_magenta(image, size):
    backdrop = Image.new("RGBA", size, "magenta")
    return Image.alpha_composite(backdrop, image.convert("RGBA").resize(size)).convert("RGB")


@pytest.mark.parametrize("name", CASES)
def test_the_thumbnail_looks_like_the_original(name):
    make, expected = CASES[name]
    info, thumbnail = decode(make())
    assert (info.mime_type, info.width, info.height) == (f"image/{name.split(',')[0]}", 600, 400)
    small = opened(thumbnail)
    assert (small.format, small.size) == ("WEBP", (256, 171))
    assert not {"exif", "icc_profile", "xmp"} & small.info.keys()
    difference = ImageChops.difference(*(on_magenta(i, small.size) for i in (small, expected)))
    # Ink cannot show every colour that a screen can.
    assert max(ImageStat.Stat(difference).mean) < (20 if "cmyk profile" in name else 4)


@pytest.mark.parametrize(
    ("size", "expected"),
    [((1, 1), (1, 1)), ((32, 32), (32, 32)), ((20_000, 2), (256, 1)), ((3, 900), (1, 256))],
)
def test_thumbnails_are_never_enlarged_or_empty(size, expected):
    assert opened(decode(picture(size=size))[1]).size == expected


@pytest.mark.parametrize("format", ["PNG", "JPEG", "WEBP", "GIF"])
@pytest.mark.parametrize("kept", [0.02, 0.5, 0.9])
def test_a_file_that_is_cut_short_is_refused(format, kept):
    data = encode(Image.effect_noise((400, 400), 60).convert("RGB"), format)
    with pytest.raises(BadImage, match="damaged"):
        decode(data[: int(len(data) * kept)])


@pytest.mark.parametrize("data", [b"", b"<svg/>", picture(format="TIFF"), picture(format="BMP")])
def test_other_formats_are_refused(data):
    with pytest.raises(BadImage, match="not a PNG, JPEG, WebP or GIF"):
        decode(data)


def test_limits_are_checked_before_decoding():
    small = picture()
    header = b"IHDR" + struct.pack(">II", 30_000, 30_000) + small[24:29]
    huge = small[:12] + header + struct.pack(">I", zlib.crc32(header)) + small[33:]
    with pytest.raises(BadImage, match="30000x30000, over 80 megapixels"):
        decode(huge)
    with pytest.raises(BadImage, match="larger than 50 MB"):
        decode(small + bytes(50_000_000))


def strokes_on_nothing():
    mask = Image.new("RGBA", (64, 48), (255, 255, 255, 0))
    mask.paste("white", (0, 0, 32, 48))
    return encode(mask)


@pytest.mark.parametrize(
    "mask",
    [
        left_half_mask(),
        encode(opened(left_half_mask()).convert("1")),
        encode(opened(left_half_mask()).convert("RGBA")),
        encode(opened(left_half_mask()), "JPEG"),
        sixteen_bit(opened(left_half_mask()), "grey16"),
        strokes_on_nothing(),
    ],
    ids=["grey", "1 bit", "opaque", "jpeg", "16 bits", "strokes"],
)
def test_masks_become_black_and_white(mask):
    plain = opened(plain_mask(mask, identify(picture())))
    assert plain.convert("L").tobytes() == opened(left_half_mask()).tobytes()


@pytest.mark.parametrize(
    ("mask", "message"),
    [
        (left_half_mask((10, 10)), "is 10x10, but the first input is 64x48"),
        (encode(see_through(Image.new("RGB", (64, 48)))), "has no white"),
        (encode(see_through(quarters((64, 48)))), "has colours and transparency"),
    ],
    ids=["size", "a hole in black", "a hole in a photo"],
)
def test_a_mask_that_would_edit_the_wrong_area_is_refused(mask, message):
    with pytest.raises(BadImage, match=message):
        plain_mask(mask, identify(picture()))
