"""The start of stage 5: which outcome each job of a run has."""

import random

from twopool.clock import Clock
from twopool.headers import Reason
from twopool.observe.meter import Meter
from twopool.pipeline.job import Job, Run
from twopool.pipeline.settle import Settler
from twopool.pipeline.spec import PoolSpec
from twopool.policy import moves, retry
from twopool.policy.dedup import Stamp
from twopool.policy.retry import Failure
from twopool.policy.throttle import Breaker

_NO_ENDING = (None, False, False)


class Outcomes:
    """It asks `policy` what follows, and has the settler carry that out."""

    def __init__(
        self, spec: PoolSpec, settler: Settler, meter: Meter, breaker: Breaker | None, clock: Clock
    ) -> None:
        self.folded = settler.folded
        self._role = spec.role
        self._schedule = spec.route.retry
        self._settler = settler
        self._meter = meter
        self._breaker = breaker
        self._clock = clock

    def settle_unwanted(self, runs: list[Run]) -> list[Job]:
        """Take out the jobs that have expired or been cancelled while they waited."""
        now = self._clock.unix_ms()
        opened = [job for run in runs for job in run.jobs if job.envelope is not None]
        unwanted = [job for job in opened if moves.has_expired(job.open().headers, now)]
        for job in unwanted:
            self._settler.move(job, moves.park(job.headers, Reason.EXPIRED, now))
        if cancelled := [job for job in opened if job.cancelled == job.copies]:
            cancelled = [job for job in cancelled if job not in unwanted]
            self._settler.cancelled(cancelled)
            unwanted += cancelled
        if gone := set(unwanted):
            for run in runs:
                run.jobs = [job for job in run.jobs if job not in gone]
        return unwanted

    def settle_lost(self, runs: list[Run]) -> None:
        """Take out the jobs whose channel went while they were with an executor."""
        for run in runs:
            for job in [job for job in run.jobs if job.is_lost]:
                run.jobs.remove(job)
                self._settler.lost(job)

    def measure(self, runs: list[Run]) -> None:
        self._meter.ran(runs)
        if self._breaker is not None and (is_open := self._breaker.take_change()) is not None:
            self._meter.breaker_changed(is_open)

    def conclude(self, runs: list[Run]) -> None:
        succeeded, now = [], self._clock.unix_ms()
        for run in runs:
            if run.failures is None and run.endings is None:
                succeeded += run.jobs
                continue
            failures, endings = run.failures or {}, run.endings or {}
            for job in run.jobs:
                stamp, again, was_forgotten = endings.get(job, _NO_ENDING)
                # A retry repairs an overtaken run too, but only a live delivery can be retried.
                if again and (job not in failures or job.is_lost):
                    self._rerun(job, was_forgotten)
                elif job in failures:
                    self._fail(job, failures[job], run.is_forgiven, stamp, now)
                else:
                    succeeded.append(job)
        self._settler.succeeded(succeeded)

    def outlived_their_timeout(self, runs: list[Run]) -> None:
        """Each was retried when it timed out, and may since have overwritten that retry's work."""
        last = self._schedule.attempts - 1  # one more run, or such runs would multiply
        for run in runs:
            for job, (_, again, _) in (run.endings or {}).items():
                if again and (job.headers.attempts or 0) < last:
                    headers = job.headers.replace(attempts=last)
                    self._settler.move(job, moves.rerun(headers, self._role))

    def _rerun(self, job: Job, was_forgotten: bool) -> None:
        if was_forgotten and job.headers.again:
            self._settler.move(job, moves.rerun_later(job.headers, self._clock.unix_ms()))
        else:
            self._settler.move(job, moves.rerun(job.headers, self._role))

    def _fail(
        self, job: Job, failure: Failure, is_forgiven: bool, stamp: Stamp | None, now_ms: int
    ) -> None:
        if is_forgiven or stamp is not None:
            failure = failure._replace(
                forgiven=is_forgiven, stamp=None if stamp is None else str(stamp)
            )
        move = retry.after_failure(job.headers, failure, self._schedule, now_ms, random.random())
        self._settler.move(job, move)
