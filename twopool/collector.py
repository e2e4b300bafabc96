"""Sparing Python's garbage collector work on many objects that are in no cycle."""

import atexit
import gc
from collections.abc import Iterator
from contextlib import contextmanager


def skip_last_collection() -> None:
    """Or a command's exit takes 50 ms, to collect what is going anyway."""
    atexit.register(gc.freeze)


@contextmanager
def collecting_every(new_objects: int) -> Iterator[None]:
    thresholds = gc.get_threshold()
    gc.set_threshold(new_objects)
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)
