"""Which routes one sender floods the ladder with, so that their messages wait as bulk."""

from itertools import cycle

from twopool.headers import Mark
from twopool.policy.ladder import LAST_HOPS

BULK_RATE = 200  # delayed messages a second, for one route; as many may come at once
LONGEST_BULK_MS = 300_000  # after a flood has ended

_COST_MS = 1000 // BULK_RATE
_TURN = 64  # messages in a row for one queue, which the broker then takes in together
_REGULAR, _LAST = Mark.REGULAR, Mark.LAST  # Python 3.11 is slow to look up an enum's member


class Volume:
    """A route stays bulk until even `BULK_RATE` would have cleared its flood.

    So its later messages do not overtake the flood.
    """

    def __init__(self) -> None:
        self._cleared: dict[str, int] = {}  # when each route's messages would be, in Unix ms
        self._floods: set[str] = set()
        self._turns = cycle([mark for mark in LAST_HOPS for _ in range(_TURN)])

    def add(self, route: str, delay_ms: int, now_ms: int, *, keeps_order: bool = True) -> Mark:
        """Count a message if it is delayed, and choose the queue for its last hop.

        A flood takes the two in turn, unless it `keeps_order`.
        """
        if not delay_ms:
            return _REGULAR
        ahead = self._cleared.get(route, 0) - now_ms
        if ahead <= 0:
            ahead = 0
            self._floods.discard(route)
        elif ahead >= 1000:
            self._floods.add(route)
        self._cleared[route] = now_ms + min(ahead + _COST_MS, LONGEST_BULK_MS)
        if route not in self._floods:
            return _REGULAR
        return _LAST if keeps_order else next(self._turns)
