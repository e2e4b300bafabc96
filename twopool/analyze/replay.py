"""A trace, run through one primary pool in simulated time. Every run succeeds, at one cost.

The buffer and the dedup rules are the worker's own. Around them, this mirrors `runtime/line.py`
and `runtime/gate.py`: copies fold until their run starts, and a key has one run at a time.
"""

import heapq
import itertools
import math
from collections import defaultdict, deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial

from twopool.analyze.trace import NO_KEY
from twopool.config import Route
from twopool.headers import QueueRole
from twopool.policy import dedup
from twopool.policy.buffer import Buffer
from twopool.policy.dedup import Claim, Covered, Record, Rules, Ticket, Wait, micros
from twopool.policy.prefetch import WORK_AHEAD
from twopool.runtime.gate import MOST_ASIDE
from twopool.runtime.pacer import MOST_AHEAD

_TIMER_SLACK = 1000  # the worker sets its timers this many microseconds late
_CLAIMS = {hurried: Claim(b"", 0, hurried=hurried) for hurried in (False, True)}


@dataclass
class Result:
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


@dataclass(slots=True)
class _Job:
    key: int
    size: int
    stamp: int
    first_sent: int
    total_sent: int
    copies: int = 1
    is_buffered: bool = False


def replay(
    messages: Iterable[tuple[int, int, int]], route: Route, cost: float, batch: bool
) -> Result:
    """`messages` are a trace's rows, and `cost` is the seconds that one call takes."""
    return _Pool(route, cost, batch).play(messages)


class _Pool:
    def __init__(self, route: Route, cost: float, batch: bool) -> None:
        self._result = Result()
        self._now = 0
        self._timers: list[tuple[int, int, Callable[[], None]]] = []
        self._order = itertools.count()
        self._cost = micros(cost)
        self._batch = batch
        self._folds = dedup.folds(route)
        self._rules = Rules.of(route, secondary=False)
        self._records: defaultdict[int, Record] = defaultdict(Record)
        self._buffer = Buffer[_Job](route.buffer) if route.buffer else None
        self._is_watching = False
        self._ready: deque[list[_Job]] = deque()
        self._survivors: dict[int, _Job] = {}
        self._running: dict[int, list[_Job]] = {}  # each key, and the copies that wait behind it
        self._slots = route.primary.concurrency
        self._busy = self._held = self._aside = 0
        self._prefetch = _prefetch(route, cost, batch)

    def play(self, messages: Iterable[tuple[int, int, int]]) -> Result:
        for sent, key, size in messages:
            # While the worker's hands are full, a message waits in the broker, and cannot fold.
            while self._timers and (self._timers[0][0] <= sent or self._is_full()):
                self._fire()
            self._now = max(self._now, sent)
            self._add(sent, key if self._folds else NO_KEY, size)
            self._start_runs()
        while self._timers:
            self._fire()
        return self._result

    def _is_full(self) -> bool:
        return self._held - self._aside >= self._prefetch

    def _later(self, span: int, action: Callable[[], None]) -> None:
        heapq.heappush(self._timers, (self._now + span, next(self._order), action))

    def _fire(self) -> None:
        self._now, _, action = heapq.heappop(self._timers)
        action()
        self._start_runs()

    def _add(self, sent: int, key: int, size: int) -> None:
        self._result.messages += 1
        if survivor := self._survivors.get(key):
            survivor.stamp = self._now
            survivor.total_sent += sent
            survivor.copies += 1
            if self._buffer and survivor.is_buffered:
                self._buffer.fold(0, self._now / 1e6)
            return
        job = _Job(key, size, self._now, sent, sent)
        if key != NO_KEY:
            self._survivors[key] = job
        self._held += 1
        self._queue(job)

    def _queue(self, job: _Job) -> None:
        if self._buffer is None:
            self._ready.append([job])
            return
        job.is_buffered = True
        if self._buffer.add(job, job.size, self._now / 1e6):
            self._flush(self._buffer)
        elif not self._is_watching:
            self._watch(self._buffer)

    def _watch(self, buffer: Buffer[_Job]) -> None:
        left = micros(buffer.due()[0]) - self._now
        self._is_watching = bool(buffer.items) and left > 0
        if self._is_watching:
            self._later(left + _TIMER_SLACK, partial(self._watch, buffer))
        else:
            self._flush(buffer)

    def _flush(self, buffer: Buffer[_Job]) -> None:
        for job in buffer.items:
            job.is_buffered = False
        if jobs := buffer.flush():
            self._ready.extend([jobs] if self._batch else ([job] for job in jobs))

    def _start_runs(self) -> None:
        while self._ready and self._busy < self._slots:
            if run := [(job, t) for job in self._ready.popleft() if (t := self._ask(job))]:
                self._busy += 1
                self._result.runs += 1
                self._result.most_slots = max(self._result.most_slots, self._busy)
                self._later(self._cost, partial(self._finish, run))

    def _ask(self, job: _Job) -> Ticket | None:
        if job.key == NO_KEY:
            self._count_delay(job)
            return Ticket(0, self._now)
        if job.key in self._running:
            self._aside += 1
            self._running[job.key].append(job)
            return None
        claim = _CLAIMS[self._aside >= MOST_ASIDE]
        verdict = self._records[job.key].begin(claim, job.stamp, self._rules, self._now)
        if isinstance(verdict, Wait):
            self._aside += 1
            self._later(verdict.span + _TIMER_SLACK, partial(self._resume, job))
            return None
        del self._survivors[job.key]
        if isinstance(verdict, Covered):  # its work was done before: nothing waited for it
            self._held -= 1
            return None
        self._running[job.key] = []
        self._count_delay(job)
        return verdict

    def _resume(self, job: _Job) -> None:
        self._aside -= 1
        if self._batch:
            self._queue(job)
        else:
            self._ready.append([job])

    def _finish(self, run: list[tuple[_Job, Ticket]]) -> None:
        self._busy -= 1
        self._held -= len(run)
        for job, ticket in run:
            if job.key != NO_KEY:
                self._records[job.key].finish(ticket, True, self._rules, self._now)
                for waiting in self._running.pop(job.key):
                    self._resume(waiting)

    def _count_delay(self, job: _Job) -> None:
        result = self._result
        result.total_delay += (self._now * job.copies - job.total_sent) / 1e6
        result.longest_delay = max(result.longest_delay, (self._now - job.first_sent) / 1e6)


def _prefetch(route: Route, cost: float, batch: bool) -> int:
    """Where `runtime/pacer.py` settles when the slots are busy."""
    slots, buffered = route.primary.concurrency, route.buffer.size if route.buffer else 0
    in_slots = slots * (buffered if batch else 1)
    ahead = min(in_slots * WORK_AHEAD / max(cost, 1e-6), MOST_AHEAD[QueueRole.PRIMARY])
    return in_slots + buffered + math.ceil(ahead)
