"""A trace, run through the worker's own scheduler in simulated time. Every run takes one cost.

Only what lies around the scheduler is simulated: the prefetch, the slots and the store.
"""

import math
from array import array
from bisect import bisect_left
from collections import Counter, defaultdict, deque
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import islice, repeat
from types import SimpleNamespace
from typing import Any

from twopool.analyze.trace import NO_KEY, Trace
from twopool.collector import collecting_every
from twopool.config import Route
from twopool.headers import QueueRole
from twopool.pipeline.demand import MOST_AHEAD
from twopool.pipeline.job import Job, Run, count_calls
from twopool.pipeline.schedule import Scheduler
from twopool.policy import dedup
from twopool.policy.buffer import Trigger
from twopool.policy.dedup import Claim, Record, Rules, micros
from twopool.policy.prefetch import WORK_AHEAD
from twopool.policy.throttle import Throttle

# All that happens within one step is handled together, as a worker handles one read of its socket.
STEP = 0.002  # seconds
STEPS_A_WAIT = 100  # a setting that holds messages back for long is replayed in longer steps
_NEAR = 1e-7  # times that differ by less do so through rounding
_MANY_FLUSHES = 10
_NO_SOURCE: Any = None
_PRIMARY = QueueRole.PRIMARY


@dataclass
class Result:
    """What one setting makes of a trace."""

    messages: int = 0
    runs: int = 0  # calls of the handler
    total_delay: float = 0  # seconds, from each message's arrival until its run began
    longest_delay: float = 0
    most_slots: int = 0
    always_full: bool = False  # its buffer never waited out its time, so a longer one does the same

    @property
    def mean_delay(self) -> float:
        return self.total_delay / (self.messages or 1)

    @property
    def saved_share(self) -> float:
        return 1 - self.runs / self.messages if self.messages else 0


class Traffic:
    """A trace's messages, made ready once for all replays. `cost` is the seconds of one call."""

    def __init__(self, trace: Trace, cost: float) -> None:
        self.cost = cost
        self.times = trace.times
        # A key that comes once meets no copy, and it is far cheaper to replay without one.
        copies = Counter(trace.keys)
        self.keys = array("Q", [key if copies[key] > 1 else NO_KEY for key in trace.keys])
        self.sizes = trace.sizes

    def step_for(self, wait: float) -> float:
        """A whole number of steps make one call."""
        longest = max(STEP, wait / STEPS_A_WAIT)
        return self.cost / math.ceil(self.cost / longest) if self.cost else longest

    def arrivals(self, step: float) -> Iterator[tuple[int, float]]:
        """How many are sent at each step that has any, and its time."""
        times, micros_a_step, start = self.times, step * 1e6, 0
        while start < len(times):
            number = round(times[start] / micros_a_step)
            end = bisect_left(times, (number + 0.5) * micros_a_step, start + 1)
            yield end - start, number * step
            start = end


def replay(
    traffic: Traffic, route: Route, batch: bool, step: float, tolerable: float = math.inf
) -> Result:
    """It stops, with a result for part of the traffic, at a delay that is not `tolerable`."""
    with collecting_every(100_000):  # or the collector would walk each key's record over and over
        return _Simulation(traffic, route, batch, step).play(tolerable)


@lru_cache(maxsize=4096)
def _delivery(size: int) -> Any:
    """The scheduler reads only its size."""
    return SimpleNamespace(body=range(size), properties=b"")


class _Traced(Job, gc=False):
    """A row of a trace."""

    later: float = 0.0  # the sum of the seconds by which its copies came after `arrived`
    is_lost = can_expire = False

    def absorb(self, other: Any) -> None:
        assert self.claim is not None
        self.claim.absorb(other.claim)
        if (after := other.arrived - self.arrived) >= 0:
            self.later += other.later + after * other.copies
        else:
            self.later += other.later - after * self.copies
            self.arrived = other.arrived
        self.copies += other.copies


class _Simulation:
    """One primary pool."""

    def __init__(self, traffic: Traffic, route: Route, batch: bool, step: float) -> None:
        self._step = step
        self._result = Result()
        self._now = 0.0
        self._traffic = traffic
        self._folds = dedup.folds(route)
        keys = traffic.keys if self._folds else repeat(NO_KEY)
        self._unsent: Iterator[tuple[Any, Any]] = zip(
            keys, map(_delivery, traffic.sizes), strict=False
        )
        self._rules = Rules.of(route, secondary=False)
        self._records: defaultdict[bytes, Record] = defaultdict(Record)
        self._scheduler = Scheduler(_PRIMARY, route.buffer, batch, Throttle(route), in_series=True)
        self._running: deque[tuple[float, list[Run], int]] = deque()  # the end, runs and calls
        self._busy = 0
        self._slots = route.primary.concurrency
        self._prefetch = _prefetch(route, traffic.cost, batch)
        self._held = 0
        self._next_event = math.inf

    def play(self, tolerable: float) -> Result:
        result = self._result
        for count, sent in self._traffic.arrivals(self._step):
            self._deliver(count, sent)
            if result.longest_delay > tolerable:
                return result
        flushes = self._scheduler.flushes
        filled = flushes[Trigger.SIZE] + flushes[Trigger.BYTES]
        if filled == flushes.total() >= _MANY_FLUSHES:
            result.always_full = True
            self._scheduler.flush(Trigger.STOP)  # the traffic after the trace would fill it too
            self._dispatch()
        while self._next_event < math.inf:
            self._pass_time()
        return result

    def _deliver(self, count: int, sent: float) -> None:
        """These were sent together. Those that find the prefetch full wait, and cannot fold."""
        self._result.messages += count
        while count:
            while self._next_event < sent - _NEAR or not self._room():
                self._pass_time()
            self._move_to(sent)
            at, rows = micros(self._now), islice(self._unsent, min(count, self._room()))
            jobs: list[Job] = [
                _Traced(delivery, _NO_SOURCE, _PRIMARY, sent, None, Claim(key, at) if key else None)
                for key, delivery in rows
            ]
            count -= len(jobs)
            self._held += len(jobs)
            self._scheduler.add(jobs, self._now)
            self._dispatch()

    def _room(self) -> int:
        room = self._prefetch - self._held + self._scheduler.aside
        return max(room, self._next_event == math.inf)

    def _pass_time(self) -> None:
        step = self._step
        self._move_to(max(self._next_event, math.ceil(self._next_event / step - _NEAR) * step))
        self._dispatch()

    def _move_to(self, time: float) -> None:
        now = self._now = max(self._now, time)
        records, rules = self._records, self._rules
        while self._running and self._running[0][0] <= now + _NEAR:
            (_, runs, calls), at = self._running.popleft(), micros(now)
            self._busy -= calls
            for run in runs:
                self._held -= len(run.jobs)
                for _, claim, ticket in run.tickets:
                    records[claim.key].finish(ticket, True, rules, at)
            self._scheduler.released(runs, now)
        self._scheduler.advance(now)

    def _dispatch(self) -> None:
        scheduler, now = self._scheduler, self._now
        while scheduler.ready and (runs := scheduler.take(self._slots - self._busy, now)):
            if self._folds and (claims := scheduler.claim(runs)):
                at, records, rules = micros(now), self._records, self._rules
                verdicts = [records[c.key].begin(c, c.arrived, rules, at) for c in claims]
                runs = scheduler.decide(runs, verdicts, now)
            self._start(runs)
        self._held -= len(scheduler.take_folded())
        ends = self._running[0][0] if self._running else math.inf
        self._next_event = min(ends, scheduler.wake_at)

    def _start(self, runs: list[Run]) -> None:
        if not runs:
            return
        result, now, calls = self._result, self._now, count_calls(runs)
        self._running.append((now + self._traffic.cost, runs, calls))
        self._busy += calls
        result.runs += calls
        result.most_slots = max(result.most_slots, self._busy)
        delay, first = 0.0, now
        job: Any
        for run in runs:
            for job in run.jobs:
                delay += (now - job.arrived) * job.copies - job.later
                if job.arrived < first:
                    first = job.arrived
        result.total_delay += delay
        result.longest_delay = max(result.longest_delay, now - first)


def _prefetch(route: Route, cost: float, batch: bool) -> int:
    """Where a consumer's prefetch settles when the slots are busy."""
    slots, buffered = route.primary.concurrency, route.buffer.size if route.buffer else 0
    in_slots = slots * (buffered if batch else 1)
    ahead = min(in_slots * WORK_AHEAD / max(cost, 1e-6), MOST_AHEAD[QueueRole.PRIMARY])
    return in_slots + buffered + math.ceil(ahead)
