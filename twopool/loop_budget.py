"""Sharing the event loop: a handler that never awaits would keep it for a whole backlog."""

import asyncio
import math
from collections import deque
from collections.abc import Callable

BUDGET = 0.001


class LoopBudget:
    """All who share one get about `BUDGET` of each turn of the loop, between them."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self.ends = -math.inf  # until someone asks in this turn
        self._waiting: deque[Callable[[], object]] = deque()

    def is_spent(self, now: float) -> bool:
        if self.ends == -math.inf:
            self.ends = now + BUDGET
            self._loop.call_soon(self._renew)
        return now > self.ends

    def then(self, callback: Callable[[], object]) -> None:
        """For one who found the turn spent."""
        self._waiting.append(callback)

    def _renew(self) -> None:
        self.ends = -math.inf
        waiting, self._waiting = self._waiting, deque()
        waiting.rotate(-1)  # whoever spent the last turn goes last
        for callback in waiting:
            callback()
