"""A trace, run through the worker's own scheduler in simulated time. Every run takes one cost.

Only what lies around the scheduler is simulated: the prefetch, the slots and the store.
"""

import math
from collections import defaultdict, deque
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from types import SimpleNamespace
from typing import Any

from twopool.analyze.trace import NO_KEY
from twopool.config import Route
from twopool.headers import QueueRole
from twopool.pipeline.demand import MOST_AHEAD
from twopool.pipeline.job import Job, Run
from twopool.pipeline.schedule import Scheduler
from twopool.policy import dedup
from twopool.policy.dedup import Claim, Record, Rules, micros
from twopool.policy.prefetch import WORK_AHEAD
from twopool.policy.throttle import Throttle


@dataclass
class Result:
    """What one setting makes of a trace."""

    messages: int = 0
    runs: int = 0  # calls of the handler
    total_delay: float = 0  # seconds, from each message's arrival until its run began
    longest_delay: float = 0
    most_slots: int = 0

    @property
    def mean_delay(self) -> float:
        return self.total_delay / (self.messages or 1)

    @property
    def saved_share(self) -> float:
        return 1 - self.runs / self.messages if self.messages else 0


def replay(
    messages: Iterable[tuple[int, int, int]], route: Route, cost: float, batch: bool
) -> Result:
    """`messages` are a trace's rows, and `cost` is the seconds that one call takes."""
    return _Simulation(route, cost, batch).play(messages)


@lru_cache(maxsize=4096)
def _delivery(size: int) -> Any:
    """The scheduler reads only its size."""
    return SimpleNamespace(body=range(size), properties=b"")


class _Traced(Job):
    """A row of a trace."""

    is_lost = can_expire = False

    def __init__(self, sent: float, size: int) -> None:
        self.delivery, self.role = _delivery(size), QueueRole.PRIMARY
        self.arrived = self.total_sent = sent

    def absorb(self, other: Any) -> None:
        assert self.claim is not None
        self.claim.absorb(other.claim)
        self.copies += other.copies
        self.total_sent += other.total_sent
        self.arrived = min(self.arrived, other.arrived)


class _Simulation:
    """One primary pool."""

    def __init__(self, route: Route, cost: float, batch: bool) -> None:
        self._result = Result()
        self._now = 0.0
        self._cost = cost
        self._folds = dedup.folds(route)
        self._rules = Rules.of(route, secondary=False)
        self._records: defaultdict[bytes, Record] = defaultdict(Record)
        self._scheduler = Scheduler(QueueRole.PRIMARY, route.buffer, batch, Throttle(route))
        self._running: deque[Run] = deque()
        self._slots = route.primary.concurrency
        self._prefetch = _prefetch(route, cost, batch)
        self._held = 0
        self._next_event = math.inf

    def play(self, messages: Iterable[tuple[int, int, int]]) -> Result:
        scheduler = self._scheduler
        for sent_micros, key, size in messages:
            sent = sent_micros / 1e6
            # While the worker's hands are full, a message waits in the broker, and cannot fold.
            while self._next_event <= sent or self._is_full():
                self._pass_time()
            self._now = max(self._now, sent)
            job = _Traced(sent, size)
            if self._folds and key != NO_KEY:
                job.claim = Claim(b"%d" % key, micros(self._now))
            self._result.messages += 1
            self._held += 1
            scheduler.add([job], self._now)
            self._dispatch()
        while self._next_event < math.inf:
            self._pass_time()
        return self._result

    def _is_full(self) -> bool:
        is_over = self._held >= self._prefetch and self._next_event < math.inf
        return is_over and self._held - self._scheduler.aside >= self._prefetch

    def _pass_time(self) -> None:
        self._now = now = max(self._now, self._next_event)
        while self._running and self._running[0].ended <= now:
            run = self._running.popleft()
            self._held -= len(run.jobs)
            for _, claim, ticket in run.tickets:
                self._records[claim.key].finish(ticket, True, self._rules, micros(now))
            self._scheduler.released([run], now)
        self._scheduler.advance(now)
        self._dispatch()

    def _dispatch(self) -> None:
        scheduler, now = self._scheduler, self._now
        while scheduler.ready and (runs := scheduler.take(self._slots - len(self._running), now)):
            at, records, rules = micros(now), self._records, self._rules
            verdicts = [
                records[c.key].begin(c, c.arrived, rules, at) for c in scheduler.claim(runs)
            ]
            for run in scheduler.decide(runs, verdicts, now):
                self._start(run)
        self._held -= len(scheduler.take_folded())
        ends = self._running[0].ended if self._running else math.inf
        self._next_event = min(ends, scheduler.wake_at)

    def _start(self, run: Run) -> None:
        result, now = self._result, self._now
        run.ended = now + self._cost
        self._running.append(run)
        result.runs += 1
        result.most_slots = max(result.most_slots, len(self._running))
        jobs: list[Any] = run.jobs
        for job in jobs:
            result.total_delay += now * job.copies - job.total_sent
            result.longest_delay = max(result.longest_delay, now - job.arrived)


def _prefetch(route: Route, cost: float, batch: bool) -> int:
    """Where a consumer's prefetch settles when the slots are busy."""
    slots, buffered = route.primary.concurrency, route.buffer.size if route.buffer else 0
    in_slots = slots * (buffered if batch else 1)
    ahead = min(in_slots * WORK_AHEAD / max(cost, 1e-6), MOST_AHEAD[QueueRole.PRIMARY])
    return in_slots + buffered + math.ceil(ahead)
