"""Depths, rates and waits over the last hour, from one reading after another."""

import math
from array import array
from collections import deque
from collections.abc import Mapping
from itertools import islice, zip_longest
from typing import NamedTuple

from twopool.config import Kind, Route
from twopool.headers import QueueRole
from twopool.observe.histogram import SECONDS
from twopool.observe.report import METRICS, Series
from twopool.operate.status import QueueStatus, Status
from twopool.operate.waiting.shares import Flow, Shares

KEPT_SECONDS = 3600
SMOOTHING = 5  # a rate or a wait is taken over at least this many seconds
ALL = "*"  # all routes together

NAN = math.nan

# By route, then by "NAME POOL" or "NAME POOL LABEL".
Counts = dict[str, dict[str, list[float]]]


class Point(NamedTuple):
    """A route at one moment. Rates are a second, times are seconds, and NaN is unknown."""

    primary: float = NAN
    waiting: float = NAN
    secondary: float = NAN
    parked: float = NAN
    overflow: float = NAN  # fresh, and set aside for noisy groups and blocked keys
    median_wait: float = NAN  # of fresh messages
    p99_wait: float = NAN
    primary_runs: float = NAN
    secondary_runs: float = NAN
    succeeded: float = NAN
    retried: float = NAN
    parks: float = NAN
    folded: float = NAN
    run_time: float = NAN

    @property
    def backlog(self) -> float:
        return self.secondary + self.overflow + (0 if math.isnan(self.waiting) else self.waiting)

    @property
    def runs(self) -> float:
        return self.primary_runs + self.secondary_runs


class History:
    """Counters are compared worker by worker, so one that joins or leaves makes no spike."""

    def __init__(self, routes: Mapping[str, Route]) -> None:
        self.holds = {name: _hold(route) for name, route in routes.items()}
        self.times: deque[float] = deque()
        self._points: dict[str, deque[array[float]]] = {name: deque() for name in (*routes, ALL)}
        self.shares = Shares(routes)
        self._steps: deque[tuple[float, Counts]] = deque()
        self._workers: Mapping[str, Series] = {}
        self._status: Status | None = None

    def latest(self, route: str = ALL) -> Point:
        points = self._points[route]
        return Point(*points[-1]) if points else Point()

    def last(self, count: int, route: str = ALL) -> list[Point]:
        return [Point(*each) for each in islice(reversed(self._points[route]), count)][::-1]

    def add(self, at: float, status: Status) -> None:
        """The status must have the workers' series. With no worker to ask, rates are unknown."""
        workers = {worker.id: worker.series for worker in status.workers}
        counts = _increase(self._workers, workers)
        counts[ALL] = self._together(counts)
        if self._workers.keys() & workers.keys() and at > self.times[-1]:
            self._steps.append((at - self.times[-1], counts))
            while sum(length for length, _ in self._steps) - self._steps[0][0] >= SMOOTHING:
                self._steps.popleft()
        else:
            self._steps.clear()
        flows = {name: self._flow(name, status, counts.get(name, {})) for name in status.routes}
        ladder = _unless_held(status.ladder, status.ladder_is_held, self.latest().waiting)
        waiting = self.shares.advance(ladder, flows, 1000 * at)
        points = {
            name: self._rates(name)._replace(
                primary=_depth(queues[QueueRole.PRIMARY]),
                waiting=waiting[name],
                secondary=_due(status, name),
                parked=_parked(queues[QueueRole.PARKED], self.latest(name)),
                overflow=status.overflow.get(name, 0) - status.secondary_overflow.get(name, 0),
            )
            for name, queues in status.routes.items()
        }
        totals = {
            depth: sum(filter(math.isfinite, (getattr(each, depth) for each in points.values())))
            for depth in ("primary", "secondary", "parked", "overflow")
        }
        self._append(at, points | {ALL: self._rates(ALL)._replace(waiting=ladder, **totals)})
        self._workers, self._status = workers, status

    def add_gap(self, at: float) -> None:
        """Nothing is known of this moment, and no rate spans it."""
        self._append(at, {})
        self._workers, self._status = {}, None

    def _append(self, at: float, points: Mapping[str, Point]) -> None:
        self.times.append(at)
        for name, kept in self._points.items():
            kept.append(array("d", points.get(name, Point())))
        while self.times[0] < at - KEPT_SECONDS:
            self.times.popleft()
            for kept in self._points.values():
                kept.popleft()

    def _together(self, counts: Counts) -> dict[str, list[float]]:
        """A wait in a buffer is meant, and would hide how long the other routes' messages wait."""
        together: dict[str, list[float]] = {}
        has_others = not all(self.holds.values())
        for route, own in counts.items():
            for key, values in own.items():
                if not (key.startswith("wait_seconds") and self.holds.get(route) and has_others):
                    _add(together, key, values)
        return together

    def _flow(self, route: str, status: Status, counts: dict[str, list[float]]) -> Flow:
        def ended(pool: str, *outcomes: str) -> float:
            return sum(counts.get(f"messages {pool} {each}", [0])[0] for each in outcomes)

        growth = _due(status, route) - _due(self._status or status, route)
        return Flow(
            failed=ended("primary", "retried", "scheduled", "demoted"),
            finished=ended("secondary", "succeeded", "folded", "parked", "suspected"),
            growth=0 if math.isnan(growth) else growth,
        )

    def _rates(self, route: str) -> Point:
        if not self._steps:
            return Point()
        seconds = sum(length for length, _ in self._steps)
        counts: dict[str, list[float]] = {}
        for _, step in self._steps:
            for key, values in step.get(route, {}).items():
                _add(counts, key, values)

        def rate(*keys: str) -> float:
            return sum(counts[key][0] for key in keys if key in counts) / seconds

        def outcome(name: str) -> float:
            return rate(f"messages primary {name}", f"messages secondary {name}")

        waits = counts.get("wait_seconds primary", [0])[:-1]
        *runs, run_seconds = counts.get("handler_seconds primary", [0])
        return Point(
            median_wait=quantile(waits, 0.5),
            p99_wait=quantile(waits, 0.99),
            primary_runs=rate("runs primary"),
            secondary_runs=rate("runs secondary"),
            succeeded=outcome("succeeded"),
            retried=outcome("retried"),
            parks=outcome("parked"),
            folded=outcome("folded"),
            run_time=run_seconds / sum(runs) if any(runs) else NAN,
        )


def quantile(buckets: list[float], share: float) -> float:
    """As Prometheus reads a histogram: the values are spread evenly within a bucket."""
    rank = share * sum(buckets)
    for count, low, high in zip(buckets, (0, *SECONDS), (*SECONDS, SECONDS[-1]), strict=False):
        if count and rank <= count:
            return low + (high - low) * rank / count
        rank -= count
    return NAN


def _hold(route: Route) -> float:
    """The longest that its settings keep a fresh message back."""
    window = route.dedup.window if route.dedup and route.kind is not Kind.PAYLOAD else None
    return (route.buffer.max_wait if route.buffer else 0) + (window or 0)


def _depth(queue: QueueStatus) -> float:
    return NAN if queue.ready is None else queue.ready


def _parked(queue: QueueStatus, before: Point) -> float:
    return _unless_held(_depth(queue), bool(queue.consumers), before.parked)


def _unless_held(ready: float, is_held: bool, before: float) -> float:
    """The broker does not count what a command is looking at, so the last count stands."""
    return before if is_held and before > ready else ready


def _due(status: Status, route: str) -> float:
    own = _depth(status.routes[route][QueueRole.SECONDARY])
    return own + status.secondary_overflow.get(route, 0)


def _add(counts: dict[str, list[float]], key: str, values: list[float]) -> None:
    counts[key] = [a + b for a, b in zip_longest(counts.get(key, ()), values, fillvalue=0)]


def _increase(before: Mapping[str, Series], after: Mapping[str, Series]) -> Counts:
    counts: Counts = {}
    for worker in before.keys() & after.keys():
        for key, values in after[worker].items():
            if (old := before[worker].get(key, [])) == values:
                continue
            name, *labels = key.split()
            metric = METRICS.get(name)  # a newer worker may have more
            if metric and metric.type != "gauge" and metric.labels[:1] == ("route",):
                rise = [max(a - b, 0) for a, b in zip_longest(values, old, fillvalue=0)]
                _add(counts.setdefault(labels[0], {}), " ".join([name, *labels[1:]]), rise)
    return counts
