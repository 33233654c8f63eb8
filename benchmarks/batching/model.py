"""A stand-in for a GPU: a fixed cost for each call and for each item, and no CPU."""

import time

PER_CALL = 0.010
PER_ITEM = 0.0002


def predict(items):
    """Each result says when its batch began and ended."""
    began = time.monotonic()
    time.sleep(PER_CALL + PER_ITEM * len(items))
    return [f"{began} {time.monotonic()}"] * len(items)
