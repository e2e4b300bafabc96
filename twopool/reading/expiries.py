"""When each message of a queue with a TTL will leave it, and so the order to hand them back in."""

import heapq
from array import array
from collections.abc import Callable, Iterable

from twopool.wire.frames import Delivery

TOLERANCE_MS = 500  # an estimate may be off by a tick of the ladder, and by a publish's latency


class Expiries:
    """Only the head of a queue expires, so one that goes back behind a later one is late.

    The broker's own order is exact, and is kept wherever the estimates do not contradict it. They
    do where it delivered by priority, or where a reader died with part of the queue in hand.
    """

    def __init__(self, estimate: Callable[[list[Delivery]], list[int | None]]) -> None:
        self._estimate = estimate
        self._times = array("q", [0])  # by tag, in Unix ms; they never fall within a run
        self._runs = [1]  # the first tag of each

    def add(self, deliveries: list[Delivery]) -> None:
        times = self._times
        for estimate in self._estimate(deliveries):
            at = estimate or times[-1]
            if at < times[-1] - TOLERANCE_MS:
                self._runs.append(len(times))
                times.append(at)
            else:
                times.append(max(at, times[-1]))

    def at(self, tag: int) -> int:
        """0 if it is not known."""
        return self._times[tag]

    def order(self) -> Iterable[int]:
        runs = map(range, self._runs, [*self._runs[1:], len(self._times)])
        return heapq.merge(*runs, key=self._times.__getitem__)
