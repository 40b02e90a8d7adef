"""Runs Python's cycle collector less often. At its default rate, it takes a fifth of a long network's compilation."""

import gc
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

COLLECTION_THRESHOLD = 1_000_000  # Net allocations of containers.


@contextmanager
def reduce_collection_rate() -> Iterator[None]:
    """Of nested or concurrent uses, only the one that raised the threshold restores it."""
    with ExitStack() as restore:
        if 0 < (threshold := gc.get_threshold()[0]) < COLLECTION_THRESHOLD:
            restore.callback(gc.set_threshold, threshold)
            gc.set_threshold(COLLECTION_THRESHOLD)
        yield
