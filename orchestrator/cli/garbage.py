"""Keeps the garbage collector out of the way, in a process that is ours alone."""

import atexit
import gc


def collect_garbage_seldom() -> None:
    """At its default of 700 it walks every module as they load, and then every job in flight."""
    gc.set_threshold(10_000, 3, 3)
    gc.freeze()
    atexit.register(gc.freeze)  # Or it would walk them all once more.
