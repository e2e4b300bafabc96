"""When a suspect may be in hand. Any crash meanwhile is held against it."""

import asyncio
from collections.abc import Callable

from twopool.headers import Headers, QueueRole
from twopool.pipeline.job import Job
from twopool.policy.moves import Move, Outcome

CALM = 1.0  # seconds
_WAIT_MS = 2000  # in the ladder, while another route tries a suspect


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

    def turn_away(self, job: Job, headers: Headers) -> Move | None:
        """Of the suspects that a crash already counts against, one is in hand at a time."""
        if not headers.crashes:
            return None
        other = self._holder and self._holder.source
        if other and other is not job.source and other.held and not other.ended.done():
            return Move(Outcome.SUSPECTED, QueueRole.SECONDARY, headers, _WAIT_MS)
        self._holder = job
        return None

    def _become(self, calm: bool) -> None:
        if calm != self.is_calm:
            self.is_calm = calm
            for listener in self.listeners:
                listener()
