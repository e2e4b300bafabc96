"""A route's history, as the columns that the page's charts draw."""

import json
import math
from bisect import bisect_left
from collections.abc import Callable, Sequence
from statistics import fmean

from twopool.operate.history import History

SPANS = {"5m": 300, "15m": 900, "1h": 3600}
MOST_POINTS = 300


def columns(history: History, route: str, seconds: int, now: float) -> str:
    """As JSON. Where points are merged a wait keeps its worst value, so that no spike is lost."""
    times = list(history.times)
    times = times[bisect_left(times, now - seconds) :]
    points = history.last(len(times), route)
    size = math.ceil(len(times) / MOST_POINTS) or 1

    def column(name: str, merge: Callable[[Sequence[float]], float]) -> list[float | None]:
        values = [getattr(point, name) for point in points]
        parts = (values[at : at + size] for at in range(0, len(values), size))
        known = (list(filter(math.isfinite, part)) for part in parts)
        return [round(merge(part), 5) if part else None for part in known]

    means = ("backlog", "succeeded", "retried", "parks", "folded", "runs")
    return json.dumps(
        {
            "span": [max(now - seconds, min([*times[:1], now - 60])), now],
            "time": [round(at, 1) for at in times[::size]],
            **{name: column(name, fmean) for name in means},
            **{name: column(name, max) for name in ("median_wait", "p99_wait")},
        },
        separators=(",", ":"),
    )
