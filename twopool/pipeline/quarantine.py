"""When a suspect may be in hand. Any crash meanwhile is held against it."""

import asyncio
from collections.abc import Callable

from twopool.pipeline.job import Job

CALM = 1.0  # seconds


class Quarantine:
    """A worker's one turn for suspects, which all its routes share."""

    def __init__(self) -> None:
        self.is_calm = False
        self.listeners: list[Callable[[], None]] = []
        self._timer: asyncio.TimerHandle | None = None
        self._holder: Job | None = None

    def stir(self) -> None:
        """The worker has just started, or is sending deliveries to a suspect queue.

        Another message may be about to crash it, and a crash now would leave two of each.
        """
        if self._timer is not None:
            self._timer.cancel()
        self._timer = asyncio.get_running_loop().call_later(CALM, self._become, True)
        self._become(False)

    def enter(self, job: Job) -> bool:
        """Of the suspects that a crash already counts against, one is in hand at a time."""
        other = self._holder and self._holder.source
        if other and other is not job.source and other.held and not other.ended.done():
            return False
        self._holder = job
        return True

    def _become(self, calm: bool) -> None:
        if calm != self.is_calm:
            self.is_calm = calm
            for listener in self.listeners:
                listener()
