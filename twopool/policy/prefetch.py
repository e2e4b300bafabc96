"""How many deliveries a pool should hold: enough to never starve, and no hoard."""

import math
from typing import NamedTuple, Self

WORK_AHEAD = 0.1  # seconds
MOST_BYTES = 64 << 20
MOST_PREFETCH = 65_535  # AMQP's limit

_HALF_LIFE = 0.25
_TRUST = 16  # prefetch at most this many times what has been seen: one quick run proves little


class Demand(NamedTuple):
    """What a pool has done since the last look, and what it holds that needs no slot."""

    handled: int
    busy: float  # seconds
    passed: int  # folded or sent on without a run
    elapsed: float
    aside: int
    moving: int


class Pace:
    """Messages a second, with the recent past counting most."""

    def __init__(self) -> None:
        self._count = self._seconds = 0.0

    def note(self, count: int, seconds: float) -> None:
        kept = 0.5 ** (seconds / _HALF_LIFE)
        self._count = self._count * kept + count
        self._seconds = self._seconds * kept + seconds

    def work_ahead(self) -> float:
        return self._count * min(WORK_AHEAD / self._seconds, _TRUST) if self._seconds else 0


class Prefetch:
    """One consumer's prefetch: what it aims for, and what it asks of the broker for now."""

    def __init__(self, slots: int, places: int, most_ahead: int, most_moving: int) -> None:
        """`places` is how many messages the slots and the buffer hold when they are full."""
        self.count = slots + 1  # the aim; this, until the size of a message is known
        self.asked = self.count  # of the broker, for now
        self.handled = Pace()  # over the time that the pool was busy
        self.passed = Pace()  # folded or sent on without a run, over all time
        self._slots = slots
        self._places = places
        self._most_ahead = most_ahead
        self._most_moving = max(places, most_moving)
        self._size = 1.0

    @classmethod
    def fixed(cls, count: int) -> Self:
        """For a consumer that never follows demand."""
        return cls(count - 1, 0, 0, 0)

    def follow(self, demand: Demand, held: int) -> None:
        self.handled.note(demand.handled, demand.busy)
        self.passed.note(demand.passed, demand.elapsed)
        self.adjust(demand.aside, demand.moving, held)

    def weigh(self, count: int, size: int) -> None:
        """Large messages count at once, and are forgotten over the next hundred or so."""
        mean = size / count
        self._size = max(mean, self._size + (mean - self._size) * min(count / 32, 1), 1)

    def adjust(self, aside: int, moving: int, held: int) -> int:
        """`aside` wait for their time, and `moving` for a confirm. Neither may starve the slots.

        A change costs a new consumer, whose prefetch comes on top of all that is `held`.
        So small changes are not made, and each consumer gets only half of the bytes.
        """
        fit = max(self._slots + 1, int(MOST_BYTES / 2 / self._size))
        room = min(fit, MOST_PREFETCH)
        ahead = min(self.handled.work_ahead() + self.passed.work_ahead(), self._most_ahead)
        moving = min(moving, self._most_moving)
        needed = min(room, self._places + aside + 1)
        wanted = min(room, self._places + 2 * aside + moving + max(1, math.ceil(ahead)))
        is_off = not needed <= self.count <= room * 1.25 or not 0.5 <= wanted / self.count <= 1.5
        # The present consumer may still have all of its own on the way.
        if is_off and (wanted < self.count or held + self.asked <= fit):
            self.count = wanted
        if held <= self.count:
            self.asked = self.count
        elif self.asked > self.count:
            self.asked = 1  # a surplus is worked off first
        return self.count
