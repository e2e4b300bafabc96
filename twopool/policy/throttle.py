"""How many runs a route may start just now: its rates and its breaker, for both pools."""

import math

from twopool.config import BreakerSettings, GroupBreaker, Rate, Route
from twopool.headers import QueueRole

_HEAD_START = 0.02  # how long a token that the primary pool waits for is kept for it
_LATE_TIMER = 0.001  # seconds
_MARGIN, _LONGEST_MARGIN = 0.03, 1.0  # as a share of a rate's period, and in seconds


class Bucket:
    """Evenly spaced runs, and never more than the rate's count in any one period.

    A run starts a varying time after it is let go, so a late one could fall into a period that is
    already full. To allow for that, a pause of `margin` follows each period's worth of runs.
    """

    def __init__(self, rate: Rate, times: int = 1) -> None:
        rate = Rate(rate.count * times, rate.period)
        # A little depth makes up for late timers. The refill is slower by as much, so a slow rate
        # loses less without it.
        deep = min(rate.count, rate.count / rate.period) // 50
        is_slow = rate.count * _LATE_TIMER / rate.period < 1 / rate.count
        self.depth = 1 if is_slow or rate.count == 1 else max(2, int(deep))
        self.per_second = (rate.count - self.depth + 1) / rate.period
        self.margin = min(rate.period * _MARGIN, _LONGEST_MARGIN)
        self.count = rate.count
        self._full_at = -math.inf
        self._spent = 0  # since the last pause

    def is_at_rest(self, now: float) -> bool:
        """Whether a new bucket would do the same."""
        return now >= self._full_at + self.margin

    def wait(self, now: float, leave: int = 0) -> float:
        """Until one run may start and still `leave` that many."""
        return self._full_at - now - (self.depth - 1 - leave) / self.per_second

    def spend(self, now: float, count: int) -> None:
        spent = 0 if self.is_at_rest(now) else self._spent
        pauses, self._spent = divmod(spent + count, self.count)
        cost = count / self.per_second + pauses * self.margin
        self._full_at = max(self._full_at, now) + cost


class Breaker:
    """It opens after so many failures in a row, and closes at a success."""

    def __init__(self, settings: BreakerSettings | GroupBreaker) -> None:
        self.is_open = self._was_open = False
        self._settings = settings
        self.failures = 0
        self._closed_at = self._probed_at = -math.inf
        self._credit = math.inf  # secondary runs that may start; after an outage it doubles from 1

    @property
    def sheds(self) -> bool:
        return self.is_open and getattr(self._settings, "overflow", None) == "demote"

    def take_change(self) -> bool | None:
        """Whether it is open, if that has changed since the last call."""
        was_open, self._was_open = self._was_open, self.is_open
        return None if was_open == self.is_open else self.is_open

    def wait(self, now: float) -> float:
        """Until the secondary pool may start a run."""
        if self.is_open:
            return self._probed_at + self._settings.cooldown - now
        return 0 if self._credit >= 1 else math.inf

    def spend(self, now: float, count: int) -> None:
        self._credit -= count
        if self.is_open:
            self._probed_at = now if count > 0 else -math.inf

    def ended(self, pool: QueueRole, succeeded: bool | None, began: float, now: float) -> bool:
        """Whether the run fell in an outage. `succeeded` is None if it says nothing of one."""
        if pool is QueueRole.SECONDARY:
            self._credit += 2 if succeeded else 1
        in_outage = self.is_open or began < self._closed_at
        if succeeded:
            if self.is_open:
                self.is_open, self._closed_at, self._credit = False, now, 1
            self.failures = 0
        elif succeeded is False and not in_outage:
            self.failures += 1
            if self.failures >= self._settings.failures:
                self.is_open, self._probed_at = True, now
        return in_outage


class Throttle:
    """One worker's limits on one route. Its rates are for each of its `processes`."""

    def __init__(self, route: Route, processes: int = 1) -> None:
        self.breaker = Breaker(route.breaker) if route.breaker else None
        self._both = Bucket(route.rate, processes) if route.rate else None
        self._secondary = Bucket(route.secondary.rate, processes) if route.secondary.rate else None
        self._kept_until = -math.inf

    @property
    def is_open(self) -> bool:
        return self.breaker is not None and self.breaker.is_open

    def limits(self, pool: QueueRole) -> bool:
        return bool(self._limits(pool))

    def wait(self, pool: QueueRole, now: float) -> float:
        """Seconds until this pool, which has work, may start a run. At most 0 if it may now."""
        if pool is QueueRole.PRIMARY:
            wait = self._both.wait(now) if self._both else 0
            if wait > 0:
                self._kept_until = now + wait + _HEAD_START
            return wait
        return max(
            self._kept_until - now,
            self._both.wait(now, leave=self._both.depth // 2) if self._both else 0,
            self._secondary.wait(now) if self._secondary else 0,
            self.breaker.wait(now) if self.breaker else 0,
        )

    def spend(self, pool: QueueRole, now: float, count: int = 1) -> None:
        """A count of -1 gives back what a run did not need after all."""
        for limit in self._limits(pool):
            limit.spend(now, count)

    def _limits(self, pool: QueueRole) -> list[Bucket | Breaker]:
        own = (self._secondary, self.breaker) if pool is QueueRole.SECONDARY else ()
        return [limit for limit in (self._both, *own) if limit is not None]
