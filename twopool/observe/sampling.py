"""Estimates from a random sample of runs: exact when runs are few, and cheap when they are many."""

import math
from collections import OrderedDict

SAMPLES_PER_SECOND = 500
REPEAT_WINDOW = 1.0  # seconds
MOST_WATCHED = 5000


class Sampler:
    """Each run is to be sampled with this `chance`, and then stands for the others too.

    The chance depends only on earlier runs, so sums over the sample are unbiased.
    """

    __slots__ = ("_reviewed", "_runs", "_taken", "_weight", "chance", "review_at")

    def __init__(self) -> None:
        self._set_weight(1)
        self.review_at = self._reviewed = -math.inf
        self._runs = self._taken = 0

    def review(self, now: float, runs: int) -> None:
        """Follow the rate. `runs` counts all so far."""
        rate = (runs - self._runs) / (now - self._reviewed)
        self._set_weight(max(1, math.ceil(rate / SAMPLES_PER_SECOND)))
        self._reviewed, self.review_at, self._runs, self._taken = now, now + 1, runs, 0

    def take(self) -> int:
        """This sample's weight. A burst thins the sample without waiting for a review."""
        weight = self._weight
        self._taken += 1
        if self._taken % SAMPLES_PER_SECOND == 0:
            self._set_weight(weight * 2)
        return weight

    def _set_weight(self, weight: int) -> None:
        self._weight, self.chance = weight, 1 / weight


class Repeats:
    """The runs whose key had run within the last second, and the time that they took.

    As many runs have such a predecessor as have such a successor. So it is enough to watch the
    keys of sampled runs, and see which come back. To sample keys instead would hit or miss a hot
    one altogether.
    """

    __slots__ = ("runs", "seconds", "watched")

    def __init__(self) -> None:
        self.runs = 0
        self.seconds = 0.0
        self.watched: OrderedDict[int, tuple[float, int]] = OrderedDict()

    def watch(self, key: int, ended: float, weight: int) -> None:
        self.watched[key] = (ended, weight)
        if len(self.watched) > MOST_WATCHED:
            self.watched.popitem(last=False)

    def came_back(self, key: int, began: float, seconds: float) -> None:
        ended, weight = self.watched.pop(key)
        if began - ended <= REPEAT_WINDOW:
            self.runs += weight
            self.seconds += weight * seconds
