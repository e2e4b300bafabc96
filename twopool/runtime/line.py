"""Where a pool's jobs wait for a slot. Until one starts, later copies fold into it."""

import asyncio
from collections import deque
from collections.abc import Callable
from operator import attrgetter

from twopool.clock import Clock
from twopool.config import BufferSettings
from twopool.headers import QueueRole
from twopool.observe.meter import Meter
from twopool.policy.buffer import Buffer, Trigger, batches
from twopool.runtime.job import Job
from twopool.runtime.settle import Settler


class Line:
    def __init__(
        self,
        buffer: BufferSettings | None,
        batch: bool,
        settler: Settler,
        meter: Meter,
        clock: Clock,
    ) -> None:
        self.ready: deque[list[Job]] = deque()  # each entry is one run
        self.aside: dict[Job, asyncio.TimerHandle | None] = {}  # waiting for their key's turn
        self.on_ready: Callable[[], None] = lambda: None  # a timer has put something in `ready`
        self._loop = asyncio.get_running_loop()
        self._buffer = Buffer[Job](buffer) if buffer else None
        self._timer: asyncio.TimerHandle | None = None
        self._survivors: dict[bytes, Job] = {}
        self._buffered_keys: set[bytes] = set()
        self._batch = batch
        self._settler = settler
        self._meter = meter
        self._now = clock.monotonic

    def add(self, job: Job) -> None:
        if job.role is QueueRole.SUSPECT:
            self.ready.appendleft([job])  # alone, and at once: any crash counts against it
        elif job.claim is None or not self._folds_away(job):
            self._queue(job)

    def starts(self, job: Job) -> None:
        """From now on a copy may be newer than what this job's run reads."""
        if job.claim is not None and self._survivors.get(job.claim.key) is job:
            del self._survivors[job.claim.key]

    def set_aside(self, job: Job, seconds: float | None = None) -> None:
        """Keep a job that was taken from `ready`, for so long or until `resume`."""
        self.starts(job)
        if job.role is QueueRole.SUSPECT or not self._folds_away(job):
            timer = None if seconds is None else self._loop.call_later(seconds, self.resume, job)
            self.aside[job] = timer

    def resume(self, job: Job) -> None:
        if job in self.aside:
            del self.aside[job]
            if self._batch and job.role is not QueueRole.SUSPECT:
                self._queue(job)
            else:
                self.ready.append([job])
            self.on_ready()

    def hurry(self) -> None:
        """End every wait for a window: the prefetch has no room left for such jobs."""
        for job, timer in list(self.aside.items()):
            if timer is not None and job.claim is not None:
                timer.cancel()
                job.claim.hurried = True
                self.resume(job)

    def remove(self, unwanted: Callable[[Job], bool]) -> list[Job]:
        runs = [*self.ready, self._buffer.items if self._buffer else [], list(self.aside)]
        removed = [job for run in runs for job in run if unwanted(job)]
        if gone := set(removed):
            for run in runs:
                run[:] = [job for job in run if job not in gone]
            for _ in range(len(self.ready)):
                if run := self.ready.popleft():
                    self.ready.append(run)
        for job in removed:
            self.starts(job)
            if timer := self.aside.pop(job, None):
                timer.cancel()
        return removed

    def remove_first(self) -> list[Job]:
        jobs = self.ready.popleft()
        for job in jobs:
            self.starts(job)
        return jobs

    def flush(self, trigger: Trigger) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None
        self._buffered_keys.clear()
        if self._buffer and (jobs := self._buffer.flush()):
            self._meter.flushes[trigger] += 1
            if self._batch:
                self.ready.extend(batches(jobs, attrgetter("batch_limit")))
            else:
                self.ready.extend([job] for job in jobs)

    def _folds_away(self, job: Job) -> bool:
        # Losers are acknowledged at once, so a survivor must be certain to run.
        if job.claim is None or job.can_expire or job.source.ended.done():
            return False
        survivor = self._survivors.setdefault(job.claim.key, job)
        if survivor is job:
            return False
        if survivor.source.ended.done():
            self._survivors[job.claim.key] = job
            return False
        size = len(survivor.delivery.body)
        survivor.absorb(job)
        self._settler.folded(job)
        # Copies of a key that waits elsewhere must not keep the buffer from going idle.
        if self._buffer and job.claim.key in self._buffered_keys:
            growth = len(survivor.delivery.body) - size
            if trigger := self._buffer.fold(growth, self._now()):
                self.flush(trigger)
        return True

    def _queue(self, job: Job) -> None:
        if self._buffer is None:
            self.ready.append([job])
            return
        if job.claim is not None:
            self._buffered_keys.add(job.claim.key)
        if trigger := self._buffer.add(job, len(job.delivery.body), self._now()):
            self.flush(trigger)
        elif self._timer is None:
            self._watch_buffer()

    def _watch_buffer(self) -> None:
        assert self._buffer is not None
        due, trigger = self._buffer.due()
        left = due - self._now()
        if left > 0:
            self._timer = self._loop.call_later(left + 0.001, self._watch_buffer)
        else:
            self.flush(trigger)
            self.on_ready()
