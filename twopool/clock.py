"""The runtime's one source of time, which a test harness replaces."""

import time
from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Clock:
    # Not the loop's own time: uvloop keeps that in whole milliseconds, and once a turn.
    monotonic: Callable[[], float] = time.monotonic
    wall: Callable[[], float] = time.time

    def unix_ms(self) -> int:
        return int(self.wall() * 1000)
