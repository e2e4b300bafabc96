"""The scheduler's link to the world: it takes runs to execution, and their results to settling."""

import asyncio
import math
from collections.abc import Callable, Coroutine, Sequence
from typing import Protocol

from twopool.clock import Clock
from twopool.pipeline.execute import Execution
from twopool.pipeline.job import Job, Run, count_calls
from twopool.pipeline.leases import Leases
from twopool.pipeline.outcomes import Outcomes
from twopool.pipeline.schedule import Scheduler
from twopool.policy.dedup import micros


class CancelLookup(Protocol):
    def is_needed(self) -> bool: ...

    async def mark(self, jobs: list[Job]) -> None:
        """Set `cancelled` on each, or else pause the pool."""


class Dispatcher:
    """It has the scheduler's timer, and makes its trips to the store."""

    def __init__(
        self,
        scheduler: Scheduler,
        leases: Leases | None,
        execution: Execution,
        outcomes: Outcomes,
        may_start: Callable[[], bool],
        clock: Clock,
        on_fault: Callable[[BaseException], None],
    ) -> None:
        self.trips: set[asyncio.Task[None]] = set()
        self.after_dispatch: Callable[[], None] = lambda: None
        self.cancels: CancelLookup | None = None
        self._loop = asyncio.get_running_loop()
        self._scheduler = scheduler
        self._leases = leases
        self._execution = execution
        self._outcomes = outcomes
        self._may_start = may_start
        self._now = clock.monotonic
        self._on_fault = on_fault
        self._asking = 0  # calls that wait for the store
        self._is_due = False
        self._timer: asyncio.TimerHandle | None = None
        self._timer_at = math.inf
        execution.trips += leases is not None  # to the store
        execution.on_runs_ended = self._ended
        execution.on_runs_returned = self._returned
        execution.on_overdue_ended = self._overdue_ended

    def add(self, jobs: list[Job]) -> None:
        self._scheduler.add(jobs, self._now())
        self.dispatch_soon()

    def freed(self, ended: Sequence[str], recovered: Sequence[str]) -> None:
        self._scheduler.freed(ended, recovered, self._now())
        self.dispatch_soon()

    def dispatch_soon(self) -> None:
        """Once for all that comes in this turn of the loop."""
        if not self._is_due:
            self._is_due = True
            self._loop.call_soon(self._dispatch_or_fail)

    def dispatch(self) -> None:
        self._is_due = False
        scheduler, now = self._scheduler, self._now()
        if self._may_start():
            ahead = scheduler.may_run_ahead and (not self._leases or self._leases.may_come_early)
            room = self._execution.room(ahead=ahead) - self._asking
            if runs := scheduler.take(max(room, 0), now):
                self._start(runs, now)
            self.after_dispatch()
            self._set_timer(scheduler.wake_at, now)
        if folded := scheduler.take_folded():
            self._outcomes.folded(folded)

    def close(self) -> None:
        for cancellable in (self._timer, *self.trips):
            if cancellable is not None:
                cancellable.cancel()

    def _dispatch_or_fail(self) -> None:
        try:
            self.dispatch()
        except Exception as fault:
            self._on_fault(fault)

    def _start(self, runs: list[Run], now: float) -> None:
        if self.cancels is not None and self.cancels.is_needed():
            self._asking += count_calls(runs)
            self._send(self._look_up(self.cancels, runs))
        else:
            self._start_wanted(runs, now)

    async def _look_up(self, cancels: CancelLookup, runs: list[Run]) -> None:
        await cancels.mark([job for run in runs for job in run.jobs])
        self._asking -= count_calls(runs)
        if self._may_start():
            self._start_wanted(runs, self._now())
        else:
            self._put_back(runs)

    def _start_wanted(self, runs: list[Run], now: float) -> None:
        if unwanted := self._outcomes.settle_unwanted(runs):
            self._scheduler.forget(unwanted)
            self._scheduler.unused([run for run in runs if not run.jobs], now)
            runs = [run for run in runs if run.jobs]
            self.dispatch_soon()
        if self._leases is None:
            self._execution.start(runs)
        else:
            self._asking += count_calls(runs)
            self._send(self._acquire(self._leases, runs))

    async def _acquire(self, leases: Leases, asked: list[Run]) -> None:
        scheduler, runs = self._scheduler, asked
        if refusals := await leases.reserve(asked):
            runs = [run for run in asked if run.lease is not None]
        scheduler.refused(len(asked), refusals, self._now())
        verdicts = await leases.acquire(runs, scheduler.claim(runs))
        self._asking -= count_calls(asked)
        needed = scheduler.decide(runs, verdicts, self._now())
        if len(needed) < len(runs):
            self._send(leases.release([run for run in runs if not run.jobs], have_ended=False))
        if self._may_start() and leases.are_current(needed):
            self._execution.start(needed)
        else:
            self._returned(needed)
        self.dispatch_soon()

    def _ended(self, runs: list[Run]) -> None:
        self._scheduler.ended(runs, self._now())
        self._outcomes.measure(runs)
        if self._leases is None:
            self._outcomes.conclude(runs)
        else:
            self._send(self._release(self._leases, runs))
        self.dispatch_soon()

    async def _release(self, leases: Leases, runs: list[Run]) -> None:
        await leases.release(runs, have_ended=True)
        self._outcomes.conclude(runs)
        self._scheduler.released(runs, self._now())
        self.dispatch_soon()

    def _returned(self, runs: list[Run]) -> None:
        if self._leases is None:
            self._put_back(runs)
        else:
            self._send(self._hand_back(self._leases, runs))

    async def _hand_back(self, leases: Leases, runs: list[Run]) -> None:
        await leases.release(runs, have_ended=False)
        self._scheduler.released(runs, self._now())
        for run in runs:
            for _, claim, _ in run.tickets if run.was_cut else ():
                # It may have written old data up to now, and has used up its key's window.
                claim.stamp, claim.arrived, claim.hurried = None, micros(self._now()), True
        self._put_back(runs)

    def _put_back(self, runs: list[Run]) -> None:
        self._outcomes.settle_lost(runs)
        self._scheduler.put_back(runs, self._now())
        self.dispatch_soon()

    def _overdue_ended(self, runs: list[Run]) -> None:
        if self._leases is not None:
            self._send(self._release_overdue(self._leases, [r for r in runs if r.failures]))

    async def _release_overdue(self, leases: Leases, runs: list[Run]) -> None:
        await leases.release(runs, have_ended=False)
        self._outcomes.outlived_their_timeout(runs)

    def _send(self, trip: Coroutine[None, None, None]) -> None:
        self.trips.add(task := self._loop.create_task(trip))
        task.add_done_callback(self._trip_ended)

    def _trip_ended(self, task: asyncio.Task[None]) -> None:
        self.trips.discard(task)
        if not task.cancelled() and (fault := task.exception()):
            self._on_fault(fault)

    def _set_timer(self, wake_at: float, now: float) -> None:
        if wake_at < self._timer_at:
            if self._timer is not None:
                self._timer.cancel()
            self._timer_at = wake_at
            self._timer = self._loop.call_later(max(wake_at - now, 0.001), self._wake)

    def _wake(self) -> None:
        self._timer, self._timer_at = None, math.inf
        self._dispatch_or_fail()
