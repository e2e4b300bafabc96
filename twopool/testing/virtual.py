"""An event loop whose clock jumps to the next timer, unless something real is being waited for."""

import asyncio
import inspect
import math
import selectors
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

T = TypeVar("T")
Events = list[tuple[selectors.SelectorKey, int]]


class _Selector(selectors.DefaultSelector):
    """It tells the virtual loop when nothing is ready, so that the clock can jump."""

    when_idle: Callable[[float | None], Events]

    def select(self, timeout: float | None = None) -> Events:
        events = self.wait(0)
        return events if events or timeout == 0 else self.when_idle(timeout)

    def wait(self, real_seconds: float | None) -> Events:
        return super().select(real_seconds)


class VirtualLoop(asyncio.SelectorEventLoop):
    """Time is whole milliseconds from 0.

    It stands still while a `watched` task waits for a thread or a socket, but for no more than
    `patience` real seconds: after those the task is taken to hang.
    """

    def __init__(self, patience: float) -> None:
        self.ms = 0
        self.watched: set[asyncio.Task[Any]] = set()
        self._patience = patience
        self._is_done: Callable[[], bool] = lambda: False
        self._limit_ms: float = math.inf
        self._world = _Selector()
        self._world.when_idle = self._idle
        super().__init__(self._world)
        self._clock_resolution = 1e-5  # years in, a float no longer tells nanoseconds apart

    def time(self) -> float:
        return self.ms / 1000

    def run_until(self, is_done: Callable[[], bool], limit_ms: float = math.inf) -> None:
        """Stop at the first idle moment when it is done, or when the clock is at the limit."""
        self._is_done, self._limit_ms = is_done, limit_ms
        while True:
            try:
                return self.run_forever()
            except SystemExit:  # from a handler's own task: it reaches whoever awaits that
                continue

    async def watch(self, function: Callable[..., Awaitable[T]], *arguments: object) -> T:
        task = asyncio.current_task()
        assert task is not None
        self.watched.add(task)
        try:
            return await function(*arguments)
        finally:
            self.watched.discard(task)

    def _idle(self, next_timer: float | None) -> Events:
        if self._is_done():
            self.stop()
        elif waiting := set(filter(self._waits_for_the_world, self.watched)):
            if events := self._world.wait(self._patience):
                return events
            self.watched -= waiting
        elif self.ms >= self._limit_ms:
            self.stop()
        elif next_timer is not None:
            step = max(math.ceil(next_timer * 1000 - 0.005), 1)
            self.ms = int(min(self.ms + step, self._limit_ms))
        elif self._limit_ms < math.inf:
            self.ms = int(self._limit_ms)
        else:
            return self._world.wait(None)
        return []

    def _waits_for_the_world(self, task: asyncio.Task[Any]) -> bool:
        innermost: Any = task.get_coro()
        while inspect.iscoroutine(innermost.cr_await):
            innermost = innermost.cr_await
        if task.done() or innermost.cr_code is asyncio.sleep.__code__:
            return False
        has_sockets = len(self._world.get_map()) > 1  # one is the loop's own
        module = innermost.cr_frame.f_globals.get("__name__")
        return has_sockets or module not in ("asyncio.locks", "asyncio.queues")
