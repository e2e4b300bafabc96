"""A buffer that says when it must be flushed, and why."""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from enum import StrEnum
from typing import Generic, TypeVar

from twopool.config import BufferSettings, Kind, Route

T = TypeVar("T")

FLOOD = 200  # copies folded since the last flush
STRETCH = 10


class Elastic(BufferSettings):
    """Its times are `STRETCH` times as long once a flood of copies has folded into it."""


# For a batch handler: soon when messages are few, and full when they are many.
FOR_BATCHES = BufferSettings(size=100, max_wait=0.1, idle=0.01)
# No success can cover copies whose stamps are from another clock. Each flush runs their keys again.
FOR_BACKLOGS = Elastic(size=500, max_wait=1, idle=0.05)


def buffer_for(route: Route, *, secondary: bool, batch: bool) -> BufferSettings | None:
    if route.buffer is not None:
        return route.buffer
    if secondary and route.kind in (Kind.REFERENCE, Kind.SIGNAL):
        return FOR_BACKLOGS
    return FOR_BATCHES if batch else None


class Trigger(StrEnum):
    SIZE = "size"
    BYTES = "bytes"
    MAX_WAIT = "max_wait"
    IDLE = "idle"
    STOP = "stop"


class Buffer(Generic[T]):
    def __init__(self, settings: BufferSettings) -> None:
        self.items: list[T] = []
        self._settings = settings
        self._size, self._max_bytes = settings.size, settings.max_bytes  # a model is slow to read
        self._bytes = self._folded = 0
        self._first = self._last = 0.0

    def add(self, item: T, size: int, now: float) -> Trigger | None:
        """The trigger, if this item fills the buffer."""
        if not self.items:
            self._first, self._bytes, self._folded = now, 0, 0
        self.items.append(item)
        return Trigger.SIZE if len(self.items) >= self._size else self._grow(size, now)

    def fold(self, growth: int, now: float) -> Trigger | None:
        """A copy that folds into an item takes no place, but it does end an idle spell."""
        self._folded += 1
        return self._grow(growth, now)

    def due(self) -> tuple[float, Trigger]:
        """When time alone will flush what is here now."""
        settings = self._settings
        times = STRETCH if isinstance(settings, Elastic) and self._folded >= FLOOD else 1
        by_age = (self._first + settings.max_wait * times, Trigger.MAX_WAIT)
        return min(by_age, (self._last + (settings.idle or math.inf) * times, Trigger.IDLE))

    def flush(self) -> list[T]:
        items, self.items = self.items, []
        return items

    def _grow(self, size: int, now: float) -> Trigger | None:
        self._last = now
        self._bytes += size
        return Trigger.BYTES if self._bytes >= self._max_bytes else None


def batches(items: Iterable[T], limit_of: Callable[[T], int | None]) -> Iterator[list[T]]:
    """Items from a batch that failed keep to smaller batches, apart from the others."""
    groups: defaultdict[int | None, list[T]] = defaultdict(list)
    for item in items:
        groups[limit_of(item) or None].append(item)
    for limit, group in groups.items():
        rest = iter(group)
        while batch := list(itertools.islice(rest, limit)):
            yield batch
