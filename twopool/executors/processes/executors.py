"""All of a worker's handler processes."""

import asyncio
import itertools
import logging
import math
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

from twopool.errors import TwopoolError
from twopool.executors import hooks
from twopool.executors.base import KEY_SLOTS, Listener, ParkFacts, RunnerId
from twopool.executors.packing import Packed, encode
from twopool.executors.processes.child import FAILED_TO_LEAVE
from twopool.executors.processes.executor import ProcessExecutor
from twopool.executors.processes.launcher import Description, Launcher
from twopool.executors.processes.pool import ProcessPool
from twopool.executors.processes.process import HandlerProcess
from twopool.headers import QueueRole
from twopool.observe.report import Report, Series
from twopool.policy.retry import Failure

log = logging.getLogger("twopool.worker")

TICK = 0.05
MOST_STANDING_IN = 8  # processes for each pool, in place of blocked ones
MOST_ISOLATED = 16  # processes for each pool, for runs that may have ended another
STUCK_AFTER = 60  # seconds in which no process could start
START_WAIT = 30  # seconds for a process to start, beyond three times what the first ones took
METRICS_WAIT = 0.5
_MOST_UNREAD = 100


class ProcessExecutors:
    """Each pool has shared processes, and dedicated ones when it needs them.

    The first of `pools` gets `count` shared processes. Slots are `count` times the configured.
    """

    def __init__(
        self, launcher: Launcher, application: Description, pools: Sequence[QueueRole], count: int
    ) -> None:
        self.handlers = application.handlers
        self._ended_metrics: list[bytes] = []  # the last of each ended process, until read
        self._loop = asyncio.get_running_loop()
        self._launcher = launcher
        self._application = application
        self._count = count
        self._patience = math.inf
        self._is_stopping = False
        self._unheard: deque[tuple[Any, ...]] = deque()  # parked, and not sent to the hooks yet
        self._unheard_bytes = 0
        self._executors: list[ProcessExecutor] = []
        self._shared: dict[QueueRole, ProcessPool] = {}
        self._dedicated: dict[tuple[QueueRole, str | None], ProcessPool] = {}
        for pool, least in zip(pools, (count, 1), strict=False):
            start = partial(self._start, pool, least, None)
            self._shared[pool] = ProcessPool(start, least, least + MOST_STANDING_IN, self._ended)
        self._hook_pool = self._shared[pools[-1]]

    async def __aenter__(self) -> None:
        self._ticking = asyncio.create_task(self._tick())
        try:
            while any(len(pool.usable) < pool.least for pool in self._shared.values()):
                if failure := next((p.failure for p in self._shared.values() if p.failure), None):
                    raise failure
                await asyncio.sleep(0.005)
        except BaseException as error:
            await self.__aexit__(type(error))
            raise
        self._patience = START_WAIT + 3 * (time.monotonic() - self._launcher.began)
        for shared in self._shared.values():
            shared.patience = self._patience
        if why := self._launcher.unforkable:
            log.debug("the application's import %s, so each handler process imports it anew", why)

    async def __aexit__(self, error: object, *_: Any) -> None:
        self._ticking.cancel()
        statuses = await asyncio.gather(*(pool.close() for pool in self._pools()))
        if error is None and FAILED_TO_LEAVE in itertools.chain(*statuses):
            raise TwopoolError("the lifespan failed as the worker stopped")

    def open(self, runner: RunnerId, slots: int, listener: Listener) -> ProcessExecutor:
        route = self._application.config.routes[runner.route]
        is_own = route.executor == "process"
        key = (runner.pool, runner.route if is_own else None)
        if key not in self._dedicated:
            start = partial(self._start, runner.pool, None, route.max_memory if is_own else None)
            most = slots + runner.reads_keys if is_own else MOST_ISOLATED
            self._dedicated[key] = ProcessPool(start, 0, most, self._ended)
            self._dedicated[key].patience = self._patience
        shared = None if is_own else self._shared[runner.pool]
        is_plain = not self.handlers[runner.route].is_async
        timeout = Failure.timeout(route.timeout)
        pools = (shared, self._dedicated[key])
        self._executors.append(ProcessExecutor(runner, slots, *pools, listener, timeout, is_plain))
        return self._executors[-1]

    def parked(self, route: str, pool: QueueRole, message: Packed, facts: ParkFacts) -> None:
        if self._application.has_hooks and hooks.has_room(len(self._unheard), self._unheard_bytes):
            self._unheard.append((route, pool.value, message, facts))
            self._unheard_bytes += len(message.delivery.body)
            self._tell_hooks()

    def begin_stop(self) -> None:
        self._is_stopping = True
        for process in self._processes():
            process.begin_stop()

    async def finish_hooks(self) -> None:
        if self._application.has_hooks:
            usable = self._hook_pool.usable
            await asyncio.gather(*(each.ask("finish_hooks", "hooks_finished") for each in usable))

    def signal(self, number: int) -> None:
        for process in self._processes():
            if process.is_ready:
                process.forked.signal(number)

    def kill(self) -> None:
        for process in self._processes():
            process.forked.kill()

    async def application_metrics(self) -> tuple[list[bytes], dict[str, bytes]]:
        """The pages of processes that have ended since, and of the others by reusable names."""
        asked = [p.ask("metrics", "metrics") for p in self._processes() if p.is_usable]
        if tasks := list(map(asyncio.create_task, asked)):
            for task in (await asyncio.wait(tasks, timeout=METRICS_WAIT))[1]:
                task.cancel()
        pages: dict[str, bytes] = {}
        for role, shared in self._shared.items():
            own = [pool for (owner, _), pool in self._dedicated.items() if owner is role]
            processes = itertools.chain(*(pool.processes for pool in (shared, *own)))
            pages |= {f"{role}-{n}": process.metrics for n, process in enumerate(processes)}
        ended, self._ended_metrics = self._ended_metrics, []
        return ended, pages

    def health(self) -> Report:
        series: Series = {}
        unready, stuck = [], []
        for role, shared in self._shared.items():
            own = [pool for (owner, _), pool in list(self._dedicated.items()) if owner is role]
            series[f"processes {role}"] = [sum(len(pool.usable) for pool in (shared, *own))]
            series[f"restarts {role}"] = [sum(pool.restarts for pool in (shared, *own))]
            if since := [pool.failing_since for pool in (shared, *own) if pool.is_failing]:
                unready.append(f"a handler process of the {role} pool cannot start")
                if self._loop.time() - min(since) > STUCK_AFTER:
                    stuck.append(unready[-1])
        return Report(series, unready, stuck)

    async def _start(
        self,
        pool: QueueRole,
        sharing: int | None,
        max_memory: int | None,
        on_change: Callable[[], None],
    ) -> HandlerProcess:
        """`sharing` is how many processes the pool's slots are divided among."""
        slots: dict[RunnerId, int] = {}
        for name, route in self._application.config.routes.items():
            own = route.slots(pool) * self._count // sharing if sharing else 1
            slots |= {RunnerId(name, pool): own, RunnerId(name, pool, True): KEY_SLOTS}
        forked = await self._launcher.start()
        process = HandlerProcess(forked, pool, slots, max_memory, bool(sharing), on_change)
        if self._is_stopping:
            process.begin_stop()
        return process

    def _ended(self, process: HandlerProcess) -> None:
        if process.metrics and len(self._ended_metrics) < _MOST_UNREAD:
            self._ended_metrics.append(process.metrics)

    async def _tick(self) -> None:
        while True:
            for pool in self._pools():
                pool.tick(self._loop.time())
            for executor in self._executors:
                executor.place()
            self._tell_hooks()
            await asyncio.sleep(TICK)

    def _tell_hooks(self) -> None:
        for process in self._hook_pool.usable[:1]:
            while self._unheard and process.forked.pipe.unsent < hooks.MOST_WAITING_BYTES:
                route, pool, message, facts = self._unheard.popleft()
                self._unheard_bytes -= len(message.delivery.body)
                process.forked.pipe.send("parked", route, pool, encode(message), facts)

    def _pools(self) -> list[ProcessPool]:
        return [*self._shared.values(), *self._dedicated.values()]

    def _processes(self) -> Iterator[HandlerProcess]:
        return itertools.chain(*(pool.processes for pool in self._pools()))
