"""When a channel's acks are written. Each write is an entry in its queue's log."""

import asyncio
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from twopool.wire.acks import Acks

# Under a deep prefetch, a few wait for company.
DEEP = 256
LINGER = 0.005


class AckWriter:
    """Collects a channel's acks, and tells `on_written` of each lot."""

    def __init__(
        self, acks: Acks, write: Callable[[bytes], None], on_written: Callable[[list[int]], None]
    ) -> None:
        self.waiting: list[int] = []
        self.written = 0  # frames
        self.written_at = -math.inf
        self._loop = asyncio.get_running_loop()
        self._acks = acks
        self._write = write
        self._on_written = on_written
        self._worth_a_write = 1
        self._is_paused = False

    def add(self, *tags: int) -> None:
        before = len(self.waiting)
        self.waiting += tags
        if before < self._worth_a_write <= len(self.waiting):
            self._loop.call_soon(self.flush)
        elif not before:
            self._loop.call_later(LINGER, self.flush)

    def flush(self) -> None:
        if self.waiting and not self._is_paused:
            tags, self.waiting = self.waiting, []
            frames = self._acks.ack(tags)
            self.written += len(frames)
            self.written_at = self._loop.time()
            self._write(b"".join(frames))
            self._on_written(tags)

    @contextmanager
    def paused(self, next_prefetch: int) -> Iterator[None]:
        self._is_paused = True
        self._worth_a_write = next_prefetch // 16 if next_prefetch >= DEEP else 1
        try:
            yield
        finally:
            self._is_paused = False
            self.flush()
