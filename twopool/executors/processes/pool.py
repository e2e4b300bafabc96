"""Keeping enough handler processes running, and replacing those that end."""

import asyncio
import errno
import logging
import math
import os
from collections.abc import Awaitable, Callable
from functools import partial

from twopool.errors import TwopoolError
from twopool.executors.processes.launcher import describe_ending
from twopool.executors.processes.process import HandlerProcess
from twopool.log_limit import LogLimit

log = logging.getLogger("twopool.worker")

FIRST_PAUSE, LONGEST_PAUSE = 0.1, 10.0
STEADY_AFTER = 30  # seconds without a failure, after which pauses begin anew
IDLE_FOR = 60  # a process that is not needed is stopped after so long

_PORT_ADVICE = (
    ". Each handler process runs the import and the lifespan, and only one can listen on a port. "
    "For metrics, pass --http in place of start_http_server: it serves your own too. For any "
    "other server, pass --processes 0"
)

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
        self.patience = math.inf  # seconds for a process to become ready
        self.restarts = 0
        self.least = least
        self._loop = asyncio.get_running_loop()
        self._start = start
        self._most = most
        self._on_end = on_end
        self._starting: set[asyncio.Task[None]] = set()
        self._deaths = LogLimit(log, "a handler process ended", shown=20)
        self._pause = FIRST_PAUSE
        self._failed_at = self._paused_until = -math.inf
        self._has_worked = self._is_closed = False

    @property
    def usable(self) -> list[HandlerProcess]:
        return [process for process in self.processes if process.is_usable]

    @property
    def is_failing(self) -> bool:
        """Whether it has too few processes because they cannot start."""
        return self.failure is not None and len(self.usable) < max(self.least, 1)

    def tick(self, now: float) -> None:
        for process in self.processes:
            process.tick(now)
            if not process.is_ready and now - process.started_at > self.patience:
                text = f"a handler process did not enter its lifespan in {self.patience:.0f} s"
                process.forked.failure = TwopoolError(text)
                process.forked.kill()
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
        missing = max(self.least - len(self.usable), sum(self.wanted.values()))
        if self.failure is not None:  # one at a time, and even if its runs have gone elsewhere
            missing = int(missing > 0 or self.is_failing)
        for _ in range(min(missing - coming, self._most - len(kept) - len(self._starting))):
            self._starting.add(task := asyncio.create_task(self._add()))
            task.add_done_callback(self._starting.discard)

    async def close(self) -> list[int | None]:
        """Returns the exit status of each process."""
        self._is_closed = True
        self._deaths.flush()
        if self._starting:
            await asyncio.wait(self._starting)
        for process in self.processes:
            process.stop(is_final=True)
        if endings := [process.forked.ended for process in self.processes]:
            await asyncio.wait(endings)
        return [ended.result() for ended in endings]

    async def _add(self) -> None:
        try:
            process = await self._start(self._changed)
        except OSError as error:
            self._back_off(TwopoolError(f"cannot start a handler process: {error}"))
            self._tell_listeners()
        else:
            self.processes.append(process)
            process.forked.ended.add_done_callback(partial(self._ended, process))

    def _changed(self) -> None:
        if self.usable:
            self._has_worked = True
        if all(process.is_ready for process in self.processes):
            self.failure, self.failing_since = None, math.inf
        self._tell_listeners()

    def _ended(self, process: HandlerProcess, ended: "asyncio.Future[int | None]") -> None:
        self.processes.remove(process)
        self._on_end(process)
        what = f"handler process {process.forked.pid} {describe_ending(ended.result())}"
        was_meant, process.is_retired = process.is_retired, True
        had_runs = process.account_for_runs(ended.result())
        self.restarts += had_runs or not was_meant
        if not process.is_ready and not was_meant:
            self._back_off(process.forked.failure or TwopoolError(f"{what} as it started"))
        elif not (was_meant or had_runs):
            log.error("%s; another starts in %g s", what, self._take_a_pause())
        elif not was_meant and self._deaths.is_news(describe_ending(ended.result())):
            log.error("%s, and is replaced", what)
        self._tell_listeners()

    def _tell_listeners(self) -> None:
        for listener in self.listeners:
            listener()
        self.replenish()

    def _back_off(self, failure: TwopoolError) -> None:
        if os.strerror(errno.EADDRINUSE).lower() in str(failure).lower():
            failure.args = (f"{failure}{_PORT_ADVICE}",)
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
