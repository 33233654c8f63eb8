"""A process that decodes and shrinks plain PNGs, for `quick_png`. It ends when its worker does."""

import signal
import sys
from multiprocessing.connection import Connection

import kornia_rs
from PIL import Image


def serve(worker: Connection) -> None:
    while True:
        mode, width, height, factor = worker.recv()
        try:
            pixels = kornia_rs.io.decode_image_png_u8(
                worker.recv_bytes(), (height, width), mode.lower()
            )
        except (OSError, ValueError):
            worker.send(None)
        else:
            small = Image.frombuffer(mode, (width, height), pixels, "raw", mode, 0, 1).reduce(
                factor
            )
            worker.send((small.tobytes(), *small.size))


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # A worker that is stopping still has results.
    serve(Connection(int(sys.argv[1])))
