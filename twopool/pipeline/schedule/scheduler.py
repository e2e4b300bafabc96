"""One pool's waiting jobs, and which of them start next."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from operator import attrgetter

from twopool.config import BufferSettings
from twopool.headers import QueueRole
from twopool.pipeline.job import Job, Run
from twopool.pipeline.schedule.fair import FairQueue
from twopool.pipeline.schedule.fold import TIMER_SLACK, Deduplicator
from twopool.pipeline.schedule.ready import ReadyQueue
from twopool.policy.buffer import Buffer, Trigger, batches
from twopool.policy.dedup import Claim, Verdict
from twopool.policy.limits import Refusal
from twopool.policy.retry import downstream_works
from twopool.policy.throttle import Throttle

LONGEST_SERIES = 256
_SUSPECT = QueueRole.SUSPECT  # Python 3.11 is slow to look up an enum's member

Fold = Callable[[Job], Job | None]


class Scheduler:
    """A job folds into a duplicate or waits: in the buffer, and then for a slot.

    `take` gives runs out. On a route that folds they then pass `claim` and `decide`. Each run that
    starts comes back through `ended` or `put_back`, and last through `released`.
    """

    def __init__(
        self,
        role: QueueRole,
        buffer: BufferSettings | None,
        batch: bool,
        throttle: Throttle,
        groups: FairQueue | None = None,
        *,
        in_series: bool = False,
    ) -> None:
        """`in_series` suits a route on which no limit or breaker counts each run."""
        self._in_series = in_series
        self.groups = groups
        self.flushes: Counter[Trigger] = Counter()
        self._role = role
        self._batch = batch
        self._throttle = throttle
        self._is_throttled = throttle.limits(role)
        self._throttled_until = math.inf
        self._buffer = Buffer[Job](buffer) if buffer else None
        self._buffered: set[Job] = set()  # those with a key
        self._duplicates = Deduplicator()
        self._ready = ReadyQueue() if groups is None else groups
        self._limited_until = -math.inf
        self._most_to_ask = math.inf

    @property
    def ready(self) -> int:
        """How many runs wait for a slot. A series counts once."""
        return len(self._ready)

    @property
    def ready_since(self) -> float:
        return self._ready.oldest

    @property
    def aside(self) -> int:
        """How many jobs wait for something other than a slot or the buffer."""
        return len(self._duplicates.aside)

    @property
    def held_back(self) -> int:
        """How many runs wait because of their group."""
        return self._ready.held_back

    @property
    def may_run_ahead(self) -> bool:
        """Whether a run may be given out a moment before it can start."""
        return not self._is_throttled and not self._throttle.is_open

    @property
    def wake_at(self) -> float:
        """When time alone may give `take` something new."""
        flush_at = self._buffer.due()[0] if self._buffer and self._buffer.items else math.inf
        waits = (self._duplicates.wake_at, self._ready.wake_at, self._throttled_until)
        return min(flush_at + TIMER_SLACK, *waits)

    def add(self, jobs: list[Job], now: float) -> None:
        jobs = _without_suspects(jobs, self._ready.put_first)
        fold = self._duplicates.fold
        if self._buffer is None:
            self._make_ready([job for job in jobs if job.claim is None or not fold(job)])
        else:
            self._add_to_buffer(self._buffer, jobs, now, fold)

    def take(self, count: int, now: float) -> list[Run]:
        self.advance(now)
        self._throttled_until = math.inf
        if now < self._limited_until:
            self._throttled_until = self._limited_until
            return []
        count = int(min(count, self._most_to_ask))
        if not self._is_throttled:
            return self._ready.take(count, now)
        runs: list[Run] = []
        while len(runs) < count and self._ready:
            if (wait := self._throttle.wait(self._role, now)) > 0:
                self._throttled_until = now + max(wait, TIMER_SLACK)
                break
            if not (taken := self._ready.take(1, now)):
                break
            self._throttle.spend(self._role, now)
            runs += taken
        return runs

    def refused(self, asked: int, refusals: list[tuple[Run, Refusal]], now: float) -> None:
        """Of so many runs that asked the fleet's limits, these must wait."""
        for run, refusal in refusals:
            until = now + max(refusal.wait, TIMER_SLACK)  # a rounding error must not make it spin
            if refusal.is_for_route:
                self._limited_until = until
            elif self.groups is not None and run.group is not None:
                self.groups.block(run.group, until, refusal.is_open)
        # Many slots must not mean asking for many runs, only to be given one.
        fitting = asked - sum(refusal.is_for_route for _, refusal in refusals)
        self._most_to_ask = 2 * self._most_to_ask if fitting == asked else fitting + 1.0
        self.put_back([run for run, _ in refusals], now)

    def freed(self, ended: Sequence[str], recovered: Sequence[str], now: float) -> None:
        """In either pool, runs of these groups have `ended`, and these breakers have closed."""
        self._limited_until = -math.inf
        if self.groups is not None:
            self.groups.advance(now)
            for name in recovered:
                self.groups.block(name, now, False)
            for name in ended:
                self.groups.wake(name)

    def claim(self, runs: list[Run]) -> list[Claim]:
        return self._duplicates.claim(runs)

    def decide(self, runs: list[Run], verdicts: Iterable[Verdict], now: float) -> list[Run]:
        """The runs that may start, given the store's verdict on each claim."""
        self._resume(self._duplicates.decide(runs, iter(verdicts), now), now)
        self.unused([run for run in runs if not run.jobs], now)
        return [run for run in runs if run.jobs]

    def unused(self, runs: list[Run], now: float) -> None:
        """These were taken, and will not start."""
        self._ready.finished(runs)
        for _ in runs if self._is_throttled else ():
            self._throttle.spend(self._role, now, -1)

    def ended(self, runs: list[Run], now: float) -> None:
        self._ready.finished(runs)
        if (breaker := self._throttle.breaker) is not None:
            for run in runs:
                health = downstream_works(len(run.jobs), run.failures)
                run.is_forgiven = breaker.ended(self._role, health, run.began, now)

    def released(self, runs: list[Run], now: float) -> None:
        """The store knows that they are over, so their keys can run again."""
        self._resume(self._duplicates.release(runs), now)

    def put_back(self, runs: list[Run], now: float) -> None:
        """These were taken and must run again, before any other."""
        self.unused(runs, now)
        again = []
        for run in runs:
            half = len(run.jobs) // 2 if run.must_split else 0
            again += [run.again(jobs) for jobs in (run.jobs[:half], run.jobs[half:]) if jobs]
        self._ready.put_first(again)

    def take_excess(self, now: float, *, only_stopped: bool = False) -> list[tuple[Job, bool]]:
        """Jobs that should wait in an overflow queue, and whether each one's group is stopped."""
        excess = [] if self.groups is None else self.groups.take_excess(now, only_stopped)
        self.forget([job for job, _ in excess])
        return excess

    def noisy_groups(self) -> list[str]:
        return [] if self.groups is None else self.groups.noisy_groups()

    def take_folded(self) -> list[Job]:
        """Jobs that need no run, because another stands for them or has done their work."""
        folded, self._duplicates.folded = self._duplicates.folded, []
        return folded

    def advance(self, now: float) -> None:
        self._ready.advance(now)
        if self._duplicates.wake_at <= now:
            self._resume(self._duplicates.due(now), now)
        if self._buffer and self._buffer.items and (due := self._buffer.due())[0] <= now:
            self.flush(due[1])

    def flush(self, trigger: Trigger) -> None:
        self._buffered.clear()
        if self._buffer and (jobs := self._buffer.flush()):
            self.flushes[trigger] += 1
            if self._batch:
                for each in _by_group(jobs):
                    self._ready.add(list(map(Run, batches(each, attrgetter("batch_limit")))))
            else:
                self._make_ready(jobs)

    def hurry(self, now: float) -> None:
        """End every wait for a window: the prefetch has no room left for such jobs."""
        self._resume(self._duplicates.hurry(), now)

    def remove(self, unwanted: Callable[[Job], bool]) -> list[Job]:
        removed = self._ready.remove(unwanted) + self._duplicates.remove(unwanted)
        if self._buffer is not None:
            removed += (buffered := list(filter(unwanted, self._buffer.items)))
            gone = set(buffered)
            self._buffer.items = [job for job in self._buffer.items if job not in gone]
            self._buffered -= gone
        return self.forget(removed)

    def remove_ready(self, unwanted: Callable[[Job], bool]) -> list[Job]:
        return self.forget(self._ready.remove(unwanted))

    def remove_last(self, count: int) -> list[Job]:
        return self.forget(self._ready.remove_last(count))

    def forget(self, jobs: list[Job]) -> list[Job]:
        """These have left, so nothing may fold into them."""
        for job in jobs:
            self._duplicates.close(job)
        return jobs

    def _make_ready(self, jobs: list[Job]) -> None:
        if self._in_series:
            starts = range(0, len(jobs), LONGEST_SERIES)
            self._ready.add([Run(jobs[at : at + LONGEST_SERIES], is_series=True) for at in starts])
        else:
            self._ready.add([Run([job]) for job in jobs])

    def _add_to_buffer(self, buffer: Buffer[Job], jobs: list[Job], now: float, fold: Fold) -> None:
        for job in jobs:
            size = len(job.delivery.body)
            if job.claim is None:
                trigger = buffer.add(job, size, now)
            elif (survivor := fold(job)) is None:
                self._buffered.add(job)
                trigger = buffer.add(job, size, now)
            elif survivor in self._buffered:  # no other may keep the buffer from going idle
                trigger = buffer.fold(size - len(job.delivery.body), now)  # `job` has the loser now
            else:
                continue
            if trigger is not None:
                self.flush(trigger)

    def _resume(self, jobs: list[Job], now: float) -> None:
        if not jobs:
            return
        jobs = _without_suspects(jobs, self._ready.add)
        if self._batch and self._buffer is not None:
            self._add_to_buffer(self._buffer, jobs, now, fold=lambda _: None)
        else:
            self._make_ready(jobs)


def _without_suspects(jobs: list[Job], make_ready: Callable[[list[Run]], None]) -> list[Job]:
    """A suspect runs alone, and passes the buffer: any crash meanwhile counts against it."""
    if suspects := [Run([job], is_isolated=True) for job in jobs if job.role is _SUSPECT]:
        make_ready(suspects)
        return [job for job in jobs if job.role is not _SUSPECT]
    return jobs


def _by_group(jobs: list[Job]) -> Iterable[list[Job]]:
    """A batch is of one group, whose limits and time it counts against."""
    groups = defaultdict(list)
    for job in jobs:
        groups[job.group].append(job)
    return groups.values()
