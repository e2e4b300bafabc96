"""Keeping enough handler processes running, and replacing those that end."""

import asyncio
import logging
import math
from collections.abc import Awaitable, Callable
from functools import partial

from twopool.errors import TwopoolError
from twopool.executors.processes.launcher import describe_ending
from twopool.executors.processes.process import HandlerProcess

log = logging.getLogger("twopool.worker")

FIRST_PAUSE, LONGEST_PAUSE = 0.1, 10.0
STEADY_AFTER = 30  # seconds without a failure, after which pauses begin anew
IDLE_FOR = 60  # a process that is not needed is stopped after so long

Start = Callable[[Callable[[], None]], Awaitable[HandlerProcess]]


class ProcessPool:
    """It keeps `least` processes that answer, and has at most `most`, apart from retired ones."""

    def __init__(
        self,
        start: Start,
        least: int,
        most: int,
        on_end: Callable[[HandlerProcess], None],
    ) -> None:
        self.processes: list[HandlerProcess] = []
        self.listeners: list[Callable[[], None]] = []  # told when processes come and go
        self.wanted: dict[object, int] = {}  # more than `least`: by whom, and how many
        self.failure: TwopoolError | None = None  # why the last process could not start
        self.failing_since = math.inf
        self.restarts = 0
        self.least = least
        self._loop = asyncio.get_running_loop()
        self._start = start
        self._most = most
        self._on_end = on_end
        self._starting: set[asyncio.Task[None]] = set()
        self._pause = FIRST_PAUSE
        self._failed_at = self._paused_until = -math.inf
        self._has_worked = self._is_closed = False

    @property
    def usable(self) -> list[HandlerProcess]:
        return [process for process in self.processes if process.is_usable]

    def tick(self, now: float) -> None:
        for process in self.processes:
            process.tick(now)
        kept = self.usable[: self.least]
        for process in self.processes:
            is_unused = process.is_ready and now - process.used_at > IDLE_FOR
            if is_unused and process not in kept and not process.has_runs:
                process.stop()
        self.replenish()

    def replenish(self) -> None:
        if self._is_closed or self._loop.time() < self._paused_until:
            return
        kept = [process for process in self.processes if not process.is_retired]
        coming = len(self._starting) + sum(not process.is_ready for process in kept)
        missing = max(self.least - len(self.usable), sum(self.wanted.values())) - coming
        most = 1 - coming if self.failure else self._most - len(kept) - len(self._starting)
        for _ in range(min(missing, most)):
            self._starting.add(task := asyncio.create_task(self._add()))
            task.add_done_callback(self._starting.discard)

    async def close(self) -> None:
        self._is_closed = True
        if self._starting:
            await asyncio.wait(self._starting)
        for process in self.processes:
            process.stop(is_final=True)
        if self.processes:
            await asyncio.wait([process.forked.ended for process in self.processes])

    async def _add(self) -> None:
        try:
            process = await self._start(self._changed)
        except OSError as error:
            self._back_off(TwopoolError(f"cannot start a handler process: {error}"))
        else:
            self.processes.append(process)
            process.forked.ended.add_done_callback(partial(self._ended, process))

    def _changed(self) -> None:
        if self.usable:
            self._has_worked = True
        if all(process.is_ready for process in self.processes):
            self.failure, self.failing_since = None, math.inf
        for listener in self.listeners:
            listener()
        self.replenish()

    def _ended(self, process: HandlerProcess, ended: "asyncio.Future[int | None]") -> None:
        self.processes.remove(process)
        self._on_end(process)
        what = f"handler process {process.forked.pid} {describe_ending(ended.result())}"
        was_meant, process.is_retired = process.is_retired, True
        had_runs = process.account_for_runs(ended.result(), is_dedicated=not self.least)
        self.restarts += had_runs or not was_meant
        if not process.is_ready and not was_meant:
            self._back_off(process.forked.failure or TwopoolError(f"{what} as it started"))
        elif not (was_meant or had_runs):
            log.error("%s; another starts in %g s", what, self._take_a_pause())
        elif not was_meant:
            log.error("%s, and is replaced", what)
        for listener in self.listeners:
            listener()
        self.replenish()

    def _back_off(self, failure: TwopoolError) -> None:
        self.failure, pause = failure, self._take_a_pause()
        self.failing_since = min(self.failing_since, self._loop.time())
        if self._has_worked or not self.least:  # or else the worker ends with this error
            log.error("%s; another process starts in %g s", failure, pause)

    def _take_a_pause(self) -> float:
        now = self._loop.time()
        pause = FIRST_PAUSE if now - self._failed_at > STEADY_AFTER else self._pause
        self._failed_at, self._paused_until = now, now + pause
        self._pause = min(pause * 2, LONGEST_PAUSE)
        return pause
