"""Calling the application's `on_park` hooks, one call at a time and out of the pools' way."""

import asyncio
import logging
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, cast

from twopool.handler import Handler, finish
from twopool.observe.meter import Parked
from twopool.observe.tally import Tally, kind_of
from twopool.runtime.threads import Threads

log = logging.getLogger("twopool.worker")

ParkHook = Callable[[Parked], object]

TIMEOUT = 30
MOST_WAITING = 10_000
MOST_WAITING_BYTES = 64 << 20


class ParkHooks:
    def __init__(self, hooks: Sequence[ParkHook]) -> None:
        self.waiting: deque[Parked] = deque()  # the first is being told
        self._hooks = hooks
        self._bytes = 0
        self._more = asyncio.Event()
        self._faults = Tally("on_park failed", {})
        self._threads: list[Threads] = []

    def tell(self, parked: Parked) -> None:
        if not self._hooks:
            return
        if len(self.waiting) < MOST_WAITING and self._bytes < MOST_WAITING_BYTES:
            self.waiting.append(parked)
            self._bytes += len(parked.message.body)
            self._more.set()
        elif self._faults.is_news("it is too far behind"):
            log.error("on_park is too far behind, and misses some parked messages")

    async def run(self, state: object) -> None:
        calls = [self._caller(hook) for hook in self._hooks]
        try:
            while await self._more.wait():
                self.waiting[0].message.state = state
                for call in calls:
                    await self._call(call, self.waiting[0])
                self._bytes -= len(self.waiting.popleft().message.body)
                if not self.waiting:
                    self._more.clear()
                await asyncio.sleep(0)
        finally:
            if self.waiting:
                log.warning("stopped before on_park heard of %d messages", len(self.waiting))
            self._faults.flush()
            for threads in self._threads:
                threads.close()

    def _caller(self, hook: ParkHook) -> Callable[[Any], Awaitable[object]]:
        if Handler(hook).is_async:
            return cast(Callable[[Any], Awaitable[object]], hook)
        self._threads.append(Threads(hook, "twopool on_park"))
        return self._threads[-1].call

    async def _call(self, call: Callable[[Any], Awaitable[object]], parked: Parked) -> None:
        task = asyncio.current_task()
        assert task is not None
        try:
            async with asyncio.timeout(TIMEOUT):
                await finish(await call(parked))
        except BaseException as error:  # not even SystemExit may stop the worker
            if task.cancelling():
                raise
            if self._faults.is_news(kind_of(error)):
                extra = {"route": parked.route, "message_id": parked.message.message_id}
                log.error("on_park failed", exc_info=error, extra=extra)
