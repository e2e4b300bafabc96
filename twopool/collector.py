"""Sparing Python's garbage collector work on many objects that are in no cycle."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def collecting_every(new_objects: int) -> Iterator[None]:
    thresholds = gc.get_threshold()
    gc.set_threshold(new_objects)
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)
