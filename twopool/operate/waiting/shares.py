"""How much of the ladder is each route's. The broker counts only the whole of it."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from twopool.operate.messages.summary import Summary
from twopool.operate.waiting.message import SCHEDULED

# While no more than this share is unexplained, a route with no sign of waiting messages has none.
NEGLIGIBLE = 0.25


class Flow(NamedTuple):
    """What a route did since the last reading."""

    failed: float  # left the primary pool for the ladder or the secondary queue
    finished: float  # left the secondary pool for good
    growth: float  # of the secondary queue


class Shares:
    """An estimate that starts from the last look, and follows the workers' counters from there.

    No worker sees a producer schedule a message. So what the counters leave unexplained goes to
    the routes that had scheduled messages at the last look.
    """

    def __init__(self, routes: Iterable[str]) -> None:
        self._retries = dict.fromkeys(routes, 0.0)
        self._scheduled: Counter[str | None] = Counter()
        self._not_before: list[tuple[int, int]] = []  # when a row's first is due, and its count
        self.is_exact = True
        self.unexplained = 0.0

    def count(self, summary: Summary) -> None:
        """Start anew from a look's summary by route and reason."""
        self._retries = dict.fromkeys(self._retries, 0.0)
        self._scheduled.clear()
        self._not_before.clear()
        for row in summary.rows:
            route = row.values["route"]
            if route in self._retries and row.values["reason"] != SCHEDULED:
                self._retries[route] += row.count
            else:
                self._scheduled[route] += row.count
                self._not_before.append((row.next_due or 0, row.count))

    def advance(self, total: float, flows: Mapping[str, Flow], now_ms: float) -> dict[str, float]:
        """Each route's share of `total`, or NaN where nothing is known."""
        retries, scheduled = self._retries, self._scheduled
        self.is_exact, self.unexplained = not total or len(retries) == 1, 0
        if self.is_exact:
            self._retries = dict.fromkeys(retries, total)
            return dict(self._retries)
        for route, flow in flows.items():
            retries[route] = max(retries[route] + flow.failed - flow.finished - flow.growth, 0)
        explained = sum(retries.values())
        room = max(total - sum(count for due, count in self._not_before if due > now_ms), 0)
        if explained > room:
            retries.update({route: count * room / explained for route, count in retries.items()})
            explained = room
        rest = total - explained
        if not scheduled and rest <= NEGLIGIBLE * total:
            return {route: count * total / explained for route, count in retries.items()}
        if not scheduled:
            self.unexplained = rest
            return {route: count or math.nan for route, count in retries.items()}
        whole = scheduled.total()
        return {route: count + rest * scheduled[route] / whole for route, count in retries.items()}
