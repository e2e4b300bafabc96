"""A buffer that says when it must be flushed, and why."""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from enum import StrEnum
from typing import Generic, TypeVar

from twopool.config import BufferSettings

T = TypeVar("T")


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
        self._bytes = 0
        self._first = self._last = 0.0

    def add(self, item: T, size: int, now: float) -> Trigger | None:
        """The trigger, if this item fills the buffer."""
        if not self.items:
            self._first, self._bytes = now, 0
        self.items.append(item)
        return Trigger.SIZE if len(self.items) >= self._settings.size else self.stir(size, now)

    def stir(self, growth: int, now: float) -> Trigger | None:
        """A copy that folds takes no place, but it does end an idle spell."""
        self._last = now
        self._bytes += growth
        return Trigger.BYTES if self.items and self._bytes >= self._settings.max_bytes else None

    def due(self) -> tuple[float, Trigger]:
        """When time alone will flush what is here now."""
        idle = math.inf if self._settings.idle is None else self._settings.idle
        by_age = (self._first + self._settings.max_wait, Trigger.MAX_WAIT)
        return min(by_age, (self._last + idle, Trigger.IDLE))

    def flush(self) -> list[T]:
        items, self.items = self.items, []
        return items


def batches(items: Iterable[T], limit_of: Callable[[T], int | None]) -> Iterator[list[T]]:
    """Items from a batch that failed keep to smaller batches, apart from the others."""
    groups: defaultdict[int | None, list[T]] = defaultdict(list)
    for item in items:
        groups[limit_of(item) or None].append(item)
    for limit, group in groups.items():
        rest = iter(group)
        while batch := list(itertools.islice(rest, limit)):
            yield batch
