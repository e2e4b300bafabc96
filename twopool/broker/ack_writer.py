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
    def __init__(self, acks: Acks, write: Callable[[bytes], None]) -> None:
        self.waiting: list[int] = []
        self.written = 0  # frames
        self.written_at = -math.inf
        self._loop = asyncio.get_running_loop()
        self._acks = acks
        self._write = write
        self._worth_a_write = 1
        self._is_paused = False

    def add(self, tag: int) -> None:
        self.waiting.append(tag)
        if len(self.waiting) == self._worth_a_write:
            self._loop.call_soon(self.flush)
        elif len(self.waiting) == 1:
            self._loop.call_later(LINGER, self.flush)

    def flush(self) -> None:
        if self.waiting and not self._is_paused:
            frames = self._acks.ack(self.waiting)
            self.waiting = []
            self.written += len(frames)
            self.written_at = self._loop.time()
            self._write(b"".join(frames))

    @contextmanager
    def paused(self, next_prefetch: int) -> Iterator[None]:
        self._is_paused = True
        self._worth_a_write = next_prefetch // 16 if next_prefetch >= DEEP else 1
        try:
            yield
        finally:
            self._is_paused = False
            self.flush()
