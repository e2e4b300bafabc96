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
from twopool.collector import collecting_every
from twopool.config import Route
from twopool.headers import QueueRole
from twopool.pipeline.demand import MOST_AHEAD
from twopool.pipeline.job import Job, Run
from twopool.pipeline.schedule import Scheduler
from twopool.policy import dedup
from twopool.policy.dedup import Claim, Record, Rules, micros
from twopool.policy.prefetch import WORK_AHEAD
from twopool.policy.throttle import Throttle

# All that happens within one step is handled together, as a worker handles one read of its socket.
STEP = 0.001  # seconds, at most
_NEAR = 1e-7  # times that differ by less do so through rounding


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
    with collecting_every(100_000):  # or the collector would walk each key's record over and over
        return _Simulation(route, cost, batch).play(messages)


@lru_cache(maxsize=4096)
def _delivery(size: int) -> Any:
    """The scheduler reads only its size."""
    return SimpleNamespace(body=range(size), properties=b"")


_NO_SOURCE: Any = None


class _Traced(Job):
    """A row of a trace."""

    key: int = NO_KEY
    total_sent: float = 0.0
    is_lost = can_expire = False

    def absorb(self, other: Any) -> None:
        assert self.claim is not None
        self.claim.absorb(other.claim)
        self.copies += other.copies
        self.total_sent += other.total_sent
        if other.arrived < self.arrived:
            self.arrived = other.arrived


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
        self._step = cost / math.ceil(cost / STEP) if cost else STEP
        self._running: deque[tuple[float, list[Run]]] = deque()  # when they end, and the runs
        self._busy = 0
        self._slots = route.primary.concurrency
        self._prefetch = _prefetch(route, cost, batch)
        self._held = 0
        self._next_event = math.inf

    def play(self, messages: Iterable[tuple[int, int, int]]) -> Result:
        step, micros_a_step = self._step, self._step * 1e6
        jobs: list[_Traced] = []
        current, primary = 0, QueueRole.PRIMARY
        for sent, key, size in messages:
            if (number := round(sent / micros_a_step)) != current:
                self._deliver(jobs)
                jobs, current = [], number
            at = number * step
            jobs.append(_Traced(_delivery(size), _NO_SOURCE, primary, at, key=key, total_sent=at))
        self._deliver(jobs)
        while self._next_event < math.inf:
            self._pass_time()
        return self._result

    def _deliver(self, jobs: list[_Traced]) -> None:
        """These were sent together. Those that find the prefetch full wait, and cannot fold."""
        self._result.messages += len(jobs)
        start = 0
        while start < len(jobs):
            sent = jobs[start].arrived
            while self._next_event < sent - _NEAR or not self._room():
                self._pass_time()
            self._now = max(self._now, sent)
            self._end_runs()
            taken: list[Any] = jobs[start : start + self._room()]
            if self._folds:
                now = micros(self._now)
                for job in taken:
                    job.claim = Claim(job.key, now) if job.key != NO_KEY else None
            start += len(taken)
            self._held += len(taken)
            self._scheduler.add(taken, self._now)
            self._dispatch()

    def _room(self) -> int:
        room = self._prefetch - self._held + self._scheduler.aside
        return max(room, self._next_event == math.inf)

    def _pass_time(self) -> None:
        on_the_step = math.ceil(self._next_event / self._step - _NEAR) * self._step
        self._now = max(self._now, self._next_event, on_the_step)
        self._end_runs()
        self._dispatch()

    def _end_runs(self) -> None:
        now, records, rules = self._now, self._records, self._rules
        while self._running and self._running[0][0] <= now + _NEAR:
            runs, at = self._running.popleft()[1], micros(now)
            self._busy -= len(runs)
            for run in runs:
                self._held -= len(run.jobs)
                for _, claim, ticket in run.tickets:
                    records[claim.key].finish(ticket, True, rules, at)
            self._scheduler.released(runs, now)
        self._scheduler.advance(now)

    def _dispatch(self) -> None:
        scheduler, now = self._scheduler, self._now
        while scheduler.ready and (runs := scheduler.take(self._slots - self._busy, now)):
            if self._folds:
                at, records, rules = micros(now), self._records, self._rules
                claims = scheduler.claim(runs)
                verdicts = [records[c.key].begin(c, c.arrived, rules, at) for c in claims]
                runs = scheduler.decide(runs, verdicts, now)
            self._start(runs)
        self._held -= len(scheduler.take_folded())
        ends = self._running[0][0] if self._running else math.inf
        self._next_event = min(ends, scheduler.wake_at)

    def _start(self, runs: list[Run]) -> None:
        if not runs:
            return
        result, now = self._result, self._now
        self._running.append((now + self._cost, runs))
        self._busy += len(runs)
        result.runs += len(runs)
        result.most_slots = max(result.most_slots, self._busy)
        jobs: list[Any] = [job for run in runs for job in run.jobs]
        result.total_delay += sum([now * job.copies - job.total_sent for job in jobs])
        result.longest_delay = max(result.longest_delay, now - min([j.arrived for j in jobs]))


def _prefetch(route: Route, cost: float, batch: bool) -> int:
    """Where a consumer's prefetch settles when the slots are busy."""
    slots, buffered = route.primary.concurrency, route.buffer.size if route.buffer else 0
    in_slots = slots * (buffered if batch else 1)
    ahead = min(in_slots * WORK_AHEAD / max(cost, 1e-6), MOST_AHEAD[QueueRole.PRIMARY])
    return in_slots + buffered + math.ceil(ahead)
