"""A pool's concurrency: long-lived tasks that take runs from its line, one after another."""

import asyncio
import math
from collections import deque
from collections.abc import Callable, Container
from contextvars import copy_context

from twopool.runtime.job import Job
from twopool.runtime.runner import Run, Runner, Slot
from twopool.runtime.turn import Turn

SPARE = 100  # beyond its concurrency, this many runs may outlive their timeout at no cost


class Slots:
    def __init__(
        self,
        concurrency: int,
        ready: deque[list[Job]],
        runner: Runner,
        turn: Turn,
        on_fault: Callable[[BaseException], None],
    ) -> None:
        self.active = 0  # slots that are not resting
        self.tasks: dict[asyncio.Task[None], Slot] = {}
        self.overrun: set[asyncio.Task[None]] = set()  # given up on, and still going
        self.is_open = True
        self._loop = asyncio.get_running_loop()
        self._concurrency = concurrency
        self._ready = ready
        self._runner = runner
        self._turn = turn
        self._on_fault = on_fault
        self._now = runner.clock.monotonic
        self._throttled = runner.throttle.limits(runner.pool)
        self._context = copy_context()
        self._resting: list[asyncio.Future[None]] = []
        self._waking = False
        self._timer: asyncio.TimerHandle | None = None
        self._busy = self._busy_since = 0.0

    @property
    def capacity(self) -> int:
        """0 when so many runs hang that no more threads or tasks may be risked."""
        return max(0, min(self._concurrency, self._concurrency + SPARE - len(self.overrun)))

    @property
    def in_use(self) -> int:
        return sum(slot.run is not None for slot in self.tasks.values())

    def wake(self) -> None:
        """Put free slots to work, if there is any that they may start."""
        if self._waking or not self._ready or not self.is_open or self.active >= self.capacity:
            return
        now = self._now()
        if self._throttled and self._must_wait(now):
            return
        self._waking = True
        if self._turn.is_spent(now):
            self._turn.then(self._wake_more)
            return
        # One slot can drain the line if the handler never awaits. If it does, they double.
        for _ in range(min(self.capacity - self.active, len(self._ready), self.active or 1)):
            self._count_active(+1)
            if self._resting:
                self._resting.pop().set_result(None)
            else:
                self._add_slot()
        self._loop.call_soon(self._wake_more)

    def give_up(self, began_before: float, uncancellable: Container[object] = ()) -> list[Run]:
        """Take these runs from their slots, and replace the slots. The caller settles the runs."""
        runs = []
        for task, slot in list(self.tasks.items()):
            if slot.run is not None and slot.run.began <= began_before:
                runs.append(slot.run)
                slot.run = None
                del self.tasks[task]
                self.overrun.add(task)
                self._count_active(-1)
                if task not in uncancellable:
                    task.cancel()
        return runs

    def take_busy_time(self) -> float:
        """Seconds in which any slot was active, since the last call."""
        self._count_active(0)
        busy, self._busy = self._busy, 0.0
        return busy

    def close(self) -> None:
        self.is_open = False
        for task in (*self.tasks, *self.overrun):
            task.cancel()

    def _add_slot(self) -> None:
        slot = Slot()
        task = self._loop.create_task(self._serve(slot), context=self._context.copy())
        task.add_done_callback(self._ended)
        self.tasks[task] = slot

    async def _serve(self, slot: Slot) -> None:
        task, ready, run = asyncio.current_task(), self._ready, self._runner.run
        assert task is not None
        while True:
            if ready and self.is_open and self._may_start():
                await run(slot, ready.popleft())
                # A context variable that a handler left set must not reach the next message.
                if task.cancelling() or task in self.overrun or copy_context() != self._context:
                    return
            else:
                await self._rest()

    def _may_start(self) -> bool:
        now = self._now()
        if self._turn.is_spent(now):
            return False
        if self._throttled:
            if self._must_wait(now):
                return False
            self._runner.throttle.spend(self._runner.pool, now)
        return True

    def _must_wait(self, now: float) -> bool:
        wait = self._runner.throttle.wait(self._runner.pool, now)
        if 0 < wait < math.inf:
            if self._timer is not None:
                self._timer.cancel()
            self._timer = self._loop.call_later(max(wait, 0.001), self.wake)
        return wait > 0

    async def _rest(self) -> None:
        woken = self._loop.create_future()
        self._resting.append(woken)
        self._count_active(-1)
        if self._ready:
            self._loop.call_soon(self.wake)
        try:
            await woken
        finally:
            if woken.cancelled():
                self._resting.remove(woken)
                self._count_active(+1)

    def _wake_more(self) -> None:
        self._waking = False
        self.wake()

    def _count_active(self, change: int) -> None:
        now = self._now()
        if self.active:
            self._busy += now - self._busy_since
        self._busy_since = now
        self.active += change

    def _ended(self, task: asyncio.Task[None]) -> None:
        self.overrun.discard(task)
        if self.tasks.pop(task, None) is not None:
            self._count_active(-1)
        if not task.cancelled() and (fault := task.exception()):
            self._on_fault(fault)
        self.wake()
