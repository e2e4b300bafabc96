"""One run of a handler: from the jobs that a slot took to an outcome for each of them."""

import asyncio
import random
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from twopool.bodies.decode import Decoder, decode_json
from twopool.clock import Clock
from twopool.config import Schedule
from twopool.errors import unwrap_group
from twopool.handler import finish
from twopool.headers import QueueRole, Reason
from twopool.message import Message, decodes
from twopool.observe.meter import Meter
from twopool.policy import moves, retry
from twopool.policy.retry import Failure
from twopool.policy.throttle import Throttle
from twopool.runtime.gate import Gate
from twopool.runtime.job import Job
from twopool.runtime.permits import Endings, Permit
from twopool.runtime.settle import Settler

_NO_ENDING = (None, False)


@dataclass(slots=True)
class Run:
    jobs: list[Job]
    messages: list[Message[Any]]
    permit: Permit | None
    began: float


@dataclass(slots=True, eq=False)
class Slot:
    run: Run | None = None  # whoever takes it from here settles it


@dataclass(slots=True)
class Runner:
    pool: QueueRole
    call: Callable[[Any], Awaitable[object]]
    batch: bool
    decode: Decoder
    state: object
    schedule: Schedule
    gate: Gate | None
    throttle: Throttle
    settler: Settler
    meter: Meter
    clock: Clock

    async def run(self, slot: Slot, jobs: list[Job]) -> None:
        permit = None
        if self.pool is QueueRole.SECONDARY or self.batch or jobs[0].envelope is not None:
            jobs = [job for job in jobs if not self._parks_as_expired(job)]
        if self.gate is not None:
            permit = await self.gate.begin(jobs)
            jobs = permit.jobs
        if not jobs:
            self.throttle.spend(self.pool, self.clock.monotonic(), -1)
            return

        messages = list(map(self._message, jobs))
        slot.run = run = Run(jobs, messages, permit, self.clock.monotonic())
        valid = messages if self.decode is decode_json else list(filter(decodes, messages))
        error = None
        try:
            if valid:
                returned = await self.call(list(valid) if self.batch else valid[0])
                if returned is not None:
                    await finish(returned)
        except BaseException as raised:  # SystemExit and CancelledError are failures too
            error = unwrap_group(raised)
        if slot.run is run:
            slot.run = None
            self.conclude(run, error)
        elif self.gate and permit and not isinstance(error, asyncio.CancelledError):
            self.gate.reports.add(permit, run.jobs, self._outlived_its_timeout)
        del error  # its traceback holds this frame, and the cycle would keep the bodies alive

    def conclude(self, run: Run, error: BaseException | None) -> None:
        now = self.clock.monotonic()
        self.meter.ran(run.jobs, run.began, now)
        failures = _failures(run, error)
        forgiven = False
        if (breaker := self.throttle.breaker) is not None:
            health, was_open = _downstream_works(len(run.jobs), failures), breaker.is_open
            forgiven = breaker.ended(self.pool, health, run.began, now)
            if breaker.is_open != was_open:
                self.meter.breaker_changed(breaker.is_open)
        if self.gate and run.permit:
            self.gate.end(run.permit, failures, partial(self._settle, run, failures, forgiven))
        elif failures:
            self._settle(run, failures, forgiven, {})
        else:
            for job in run.jobs:
                self.settler.succeeded(job)

    def _settle(
        self, run: Run, failures: dict[Job, Failure], forgiven: bool, endings: Endings
    ) -> None:
        for job, message in zip(run.jobs, run.messages, strict=True):
            stamp, again = endings.get(job, _NO_ENDING)
            # A retry repairs an overtaken run too, but only a live delivery can be retried.
            if again and (job not in failures or job.source.ended.done()):
                self.settler.move(job, moves.rerun(job.headers, self.pool))
            elif job in failures:
                error, company, *_ = failures[job]
                self._fail(job, message, Failure(error, company, forgiven, stamp and str(stamp)))
            else:
                self.settler.succeeded(job)

    def _message(self, job: Job) -> Message[Any]:
        message: Message[Any]
        message = Message(job.delivery, job.envelope, self.pool, self.state, self.decode)
        message.copies = job.copies
        return message

    def _parks_as_expired(self, job: Job) -> bool:
        if not (job.can_expire and moves.has_expired(job.headers, now := self.clock.unix_ms())):
            return False
        self.settler.move(job, moves.park(job.headers, Reason.EXPIRED, now))
        return True

    def _fail(self, job: Job, message: Message[Any], failure: Failure) -> None:
        now = self.clock.unix_ms()
        move = retry.after_failure(job.headers, failure, self.schedule, now, random.random())
        self.meter.failed(message, failure.error, move)
        self.settler.move(job, move)

    def _outlived_its_timeout(self, endings: Endings) -> None:
        """It was retried when it timed out, and may since have overwritten that retry's work."""
        last = self.schedule.attempts - 1  # one more run, or such runs would multiply
        for job, (_, again) in endings.items():
            if again and (job.headers.attempts or 0) < last:
                self.settler.move(job, moves.rerun(job.headers._replace(attempts=last), self.pool))


def _failures(run: Run, error: BaseException | None) -> dict[Job, Failure]:
    failures = {}
    for index, message in enumerate(run.messages):
        if message.failure is not None:
            failures[run.jobs[index]] = Failure(message.failure)
    if error is None:
        return failures
    shared = Failure(error, company=len(run.jobs) - len(failures))
    return dict.fromkeys(run.jobs, shared) | failures


def _downstream_works(size: int, failures: dict[Job, Failure]) -> bool | None:
    if len(failures) < size:
        return True
    return False if any(retry.blames_downstream(f.error) for f in failures.values()) else None
