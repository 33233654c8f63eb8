"""A backend. For each line that it reads, it makes a call under a cap, and prints the result."""

import itertools
import mmap
import os
import sys

from orchestrator import Client
from tests.size_limits import oversized
from tests.size_limits.capped import capped


def main():
    client = Client()
    client.estimate([{"prompt": "loads libvips", "route": "image", "inputs": ["small.png"]}])
    names = vars(oversized) | vars(itertools) | {"mmap": mmap.mmap, "HUGE": "x" * 300_000_000}
    for line in sys.stdin:
        method, megabytes, arguments = line.split(" ", 2)
        given = eval(f"dict({arguments})", names)
        if method == "enqueue":
            given = {"prompt": "a fox", "route": "image"} | given
        try:
            with capped(os.getpid(), int(megabytes)):
                getattr(client, method)(**given)
        except Exception as error:
            print(f"{type(error).__name__}: {str(error)[:1000]!r}", flush=True)
        else:
            print("it was accepted", flush=True)


if __name__ == "__main__":
    main()
