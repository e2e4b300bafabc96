"""Keeping suspects apart across routes, so that a crash is held against the right message."""

import math

from twopool.runtime.job import Job

CALM = 1.0  # seconds


class Quarantine:
    def __init__(self) -> None:
        self._stirred = -math.inf
        self._holder: Job | None = None

    def stir(self, now: float) -> None:
        """Deliveries are on their way to a suspect queue, or may be."""
        self._stirred = now

    def calm_in(self, now: float) -> float:
        """A crash before those moves are acknowledged would leave two of each."""
        return self._stirred + CALM - now

    def enter(self, job: Job) -> bool:
        """Of the suspects that a crash already counts against, one is in hand at a time."""
        other = self._holder and self._holder.source
        if other and other is not job.source and other.held and not other.ended.done():
            return False
        self._holder = job
        return True
