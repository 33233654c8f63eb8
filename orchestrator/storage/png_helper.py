"""A process that decodes and shrinks plain PNGs, for `quick_png`. It ends when its worker does."""

import pickle
import signal
import socket
import sys
from typing import BinaryIO

import kornia_rs
from PIL import Image


def shrunk(data: bytes, mode: str, size: tuple[int, int], factor: int) -> object:
    try:
        pixels = kornia_rs.io.decode_image_png_u8(data, size[::-1], mode.lower())
    except (OSError, ValueError):
        return None
    small = Image.frombuffer(mode, size, pixels, "raw", mode, 0, 1).reduce(factor)
    return small.tobytes(), *small.size


def serve(worker: socket.socket, requests: BinaryIO) -> None:
    while True:
        worker.sendall(pickle.dumps(shrunk(*pickle.load(requests))))


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # A worker that is stopping still has results.
    line = socket.socket(fileno=int(sys.argv[1]))
    serve(line, line.makefile("rb"))
