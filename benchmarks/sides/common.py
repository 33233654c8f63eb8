"""What every side's program shares. Each is run by its path, with a command and its arguments."""

import os
import sys
import time
import urllib.request
from functools import cache

DATABASE, PROVIDER, BUCKET = (os.environ[name] for name in ("DATABASE", "PROVIDER", "BUCKET"))
IMAGES = ("png", "jpeg", "webp", "large")


def prompts(kind, count):
    """The provider reads an image's format from the prompt."""
    return (f"a fox {kind} {n}" for n in range(int(count)))


@cache
def mark_the_start():
    """A job that does nothing calls no provider, so the first one tells it the time."""
    urllib.request.urlopen(f"{PROVIDER}/start", b"{}").close()


def print_seconds_of(work):
    started = time.perf_counter()
    work()
    print(time.perf_counter() - started)


def paced(count, pause):
    """Prints the time of each turn."""
    began = time.time()
    for turn in range(int(count)):
        if (wait := began + turn * float(pause) - time.time()) > 0:
            time.sleep(wait)
        print(time.time())
        yield turn


def run_command(commands):
    commands[sys.argv[1]](*sys.argv[2:])
