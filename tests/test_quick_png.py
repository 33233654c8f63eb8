"""The quick way to a PNG's thumbnail must agree with libvips, on good images and bad."""

import random
import signal
import struct
import zlib
from contextlib import closing

import pytest
from PIL import Image, ImageChops, ImageCms, ImageStat

from orchestrator.storage import images
from orchestrator.storage.quick_png import QuickPng
from orchestrator.testing import Reply
from orchestrator.testing.pictures import draw_picture
from tests.support.samples import encode, opened, run


@pytest.fixture
def quick():
    with closing(QuickPng()) as quick:
        yield quick


def scene(size=(1024, 600), mode="RGB"):
    image = opened(draw_picture("a fox", *size)).convert(mode)
    if mode == "RGBA":
        image.paste((255, 0, 0, 0), (0, 0, size[0] // 2, size[1]))
    return image


def png(image, **options):
    return encode(image, compress_level=0, **options)


def verdict(data, quick):
    try:
        return images.decode(data, quick)[0]
    except images.BadImage as problem:
        return str(problem)


@pytest.mark.parametrize("mode", ["RGB", "RGBA"])
@pytest.mark.parametrize(
    "size", [(1024, 1024), (1023, 769), (300, 1500), (400, 200), (70_000 // 8, 9)]
)
def test_its_thumbnail_is_that_of_libvips(quick, size, mode):
    data = png(scene(size, mode))
    assert quick.shrink(data, 256) is not None
    ours, theirs = (opened(images.decode(data, way)[1]) for way in (quick, None))
    assert ours.mode == theirs.mode and max(ours.size) == 256
    assert abs(min(ours.size) - min(theirs.size)) <= 1
    on_white = (
        Image.alpha_composite(
            Image.new("RGBA", ours.size, "white"), each.convert("RGBA").resize(ours.size)
        )
        for each in (ours, theirs)
    )
    assert max(ImageStat.Stat(ImageChops.difference(*on_white)).mean) < 3


def test_any_other_png_is_left_to_libvips(quick):
    exif = Image.Exif()
    exif[0x0112] = 6
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    others = [png(scene(mode=mode)) for mode in ("L", "P", "LA")]
    others += [
        png(scene(), **more)
        for more in ({"exif": exif}, {"icc_profile": profile}, {"transparency": (0, 0, 0)})
    ]
    assert [quick.shrink(data, 256) for data in others] == [None] * len(others)


def test_damage_gets_the_same_verdict(quick):
    good, chance = encode(Image.effect_noise((400, 400), 60).convert("RGB")), random.Random(1)
    assert quick.shrink(good, 256) is not None
    taller = good[12:20] + struct.pack(">I", 401) + good[24:29]
    damaged = [good[:12] + taller + struct.pack(">I", zlib.crc32(taller)) + good[33:]]
    for at in (chance.randrange(41, len(good) - 100) for _ in range(30)):
        damaged += [good[:at] + good[-12:], good[:at] + bytes([good[at] ^ 1]) + good[at + 1 :]]
    for data in damaged:
        assert verdict(data, quick) == verdict(data, None)
    assert verdict(damaged[0], quick) == "is damaged or cut short"


@pytest.mark.parametrize("fate", [signal.SIGKILL, signal.SIGSTOP])
def test_a_helper_that_dies_or_hangs_costs_no_image(quick, fate, monkeypatch):
    monkeypatch.setattr("orchestrator.storage.quick_png.PATIENCE", 3)
    data = png(scene())
    first = images.decode(data, quick)
    quick._idle[0]._process.send_signal(fate)
    assert images.decode(data, quick)[0] == first[0]
    assert images.decode(data, quick) == first


def test_a_worker_uses_it_and_leaves_no_helper(sandbox, monkeypatch):
    helpers, take = [], QuickPng._take
    monkeypatch.setattr(QuickPng, "_take", lambda self: helpers.append(take(self)) or helpers[-1])
    sandbox.provider.always(Reply(images=[png(scene())]))
    [output] = run(sandbox, route="image").outputs
    assert opened(sandbox.client.read(output, thumbnail=True)).size == (256, 150)
    assert [helper._process.poll() for helper in helpers] == [-9]
