"""Shrinks the large, plain PNGs that models make, in less than half of libvips's time.

The decoder is Rust's, from kornia-rs. It holds the GIL, so it runs in helper processes. It is never
the judge of an image: whatever it does not shrink is left to libvips.
"""

from contextlib import suppress
from pathlib import Path
from typing import Any

import pyvips

from orchestrator.helpers.process import LOST, Helper

# Below this the gain is less than the round trip. Above that, libvips needs far less memory.
LEAST_BYTES, MOST_PIXELS = 200_000, 17_000_000
PATIENCE = 30.0
_BANDS = {b"\x08\x02\0\0\0": "RGB", b"\x08\x06\0\0\0": "RGBA"}  # At 8 bits, and not interlaced.
_END = b"\0\0\0\0IEND\xaeB`\x82"


class QuickPng:
    """Starts a helper for each thread that needs one at the same time."""

    def __init__(self) -> None:
        self._idle: list[Helper] = []
        self._is_closed = False

    def __reduce__(self) -> tuple[object, ...]:
        """Its helpers serve only this process. Another gets None, and does without."""
        return type(None), ()

    def shrink(self, data: bytes, edge: int) -> Any:
        """To no less than `edge` on its longer side. None where libvips must do it."""
        mode = _BANDS.get(data[24:29])
        if self._is_closed or not mode or len(data) < LEAST_BYTES or not data.endswith(_END):
            return None
        header = pyvips.Image.new_from_buffer(data, "", access="sequential")
        needs_more = header.get_typeof("icc-profile-data") or header.get_typeof("exif-data")
        if needs_more or header.bands != len(mode) or header.width * header.height > MOST_PIXELS:
            return None
        factor = max(max(header.width, header.height) // edge, 1)
        shrunk = self._ask(data, mode, (header.width, header.height), factor)
        return shrunk and pyvips.Image.new_from_memory(*shrunk, len(mode), "uchar").copy(
            interpretation="srgb"
        )

    def close(self) -> None:
        self._is_closed = True
        with suppress(IndexError):
            while True:
                self._idle.pop().close()

    def _ask(self, *request: object) -> Any:
        helper = None
        try:
            helper = self._take()
            shrunk = helper.ask(request)
        except LOST:
            if helper:
                helper.close()
            return None
        self._idle.append(helper)
        if self._is_closed:
            self.close()
        return shrunk

    def _take(self) -> Helper:
        try:
            return self._idle.pop()
        except IndexError:
            # By its path, so that it loads nothing else of this package.
            return Helper(str(Path(__file__).with_name("png_helper.py")), patience=PATIENCE)
