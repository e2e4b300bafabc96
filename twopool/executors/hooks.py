"""Calling the application's `on_park` hooks, one call at a time and out of the pools' way."""

import asyncio
import logging
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, cast

from twopool import signature
from twopool.executors.calls import AsyncFunction
from twopool.executors.threads import Threads
from twopool.handler import finish
from twopool.headers import Reason
from twopool.log_limit import LogLimit, kind_of
from twopool.message import Message
from twopool.run_scope import scoped

log = logging.getLogger("twopool.worker")

TIMEOUT = 30
MOST_WAITING = 10_000
MOST_WAITING_BYTES = 64 << 20


@dataclass(frozen=True, slots=True)
class Parked:
    """What an `on_park` hook is given."""

    route: str
    message: Message[Any]
    reason: Reason
    error: str | None  # the last one
    attempts: int


ParkHook = Callable[[Parked], object]


def has_room(waiting: int, size: int) -> bool:
    return waiting < MOST_WAITING and size < MOST_WAITING_BYTES


class ParkHooks:
    """A bounded backlog of parked messages, and the task that tells the hooks of each."""

    def __init__(
        self, hooks: Sequence[ParkHook], wrap: Callable[[AsyncFunction], AsyncFunction]
    ) -> None:
        self._waiting: deque[Parked] = deque()  # the first is being told
        self._bytes = 0
        self._faults = LogLimit(log, "on_park failed")
        self._threads: list[Threads] = []
        self._calls = [wrap(self._awaitable(scoped(hook))) for hook in hooks]
        self._telling: asyncio.Task[None] | None = None

    @property
    def is_idle(self) -> bool:
        return not self._waiting

    def tell(self, parked: Parked) -> None:
        if has_room(len(self._waiting), self._bytes):
            self._waiting.append(parked)
            self._bytes += len(parked.message.body)
            if len(self._waiting) == 1:
                self._telling = asyncio.create_task(self._tell_all())
        elif self._faults.is_news("it is too far behind"):
            log.error("on_park is too far behind, and misses some parked messages")

    async def finish(self) -> None:
        if self._telling is not None:
            await asyncio.wait([self._telling])

    def close(self) -> None:
        if self._waiting and self._telling is not None:
            log.warning("stopped before on_park heard of %d messages", len(self._waiting))
            self._telling.cancel()
        self._faults.flush()
        for threads in self._threads:
            threads.close()

    def _awaitable(self, hook: ParkHook) -> AsyncFunction:
        if signature.is_async(hook):
            return cast(AsyncFunction, hook)
        self._threads.append(Threads(hook, "twopool on_park"))
        return self._threads[-1].call

    async def _tell_all(self) -> None:
        while self._waiting:
            await asyncio.sleep(0)
            for call in self._calls:
                await self._call(call, self._waiting[0])
            self._bytes -= len(self._waiting.popleft().message.body)

    async def _call(self, call: AsyncFunction, parked: Parked) -> None:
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
