"""One pool's own threads, for a plain handler.

`ThreadPoolExecutor` would join a hung thread at exit, and wakes the loop once for each result.
"""

import asyncio
import contextvars
import queue
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from twopool.handler import finish

_Result = tuple[object, BaseException | None]
_Call = tuple[asyncio.Future[_Result], contextvars.Context, Any]


class Threads:
    def __init__(self, function: Callable[[Any], object], name: str) -> None:
        self.waiting: set[object] = set()  # tasks whose run is in a thread, beyond cancelling
        self._loop = asyncio.get_running_loop()
        self._function = function
        self._name = name
        self._calls: queue.SimpleQueue[_Call | None] = queue.SimpleQueue()
        self._results: deque[tuple[asyncio.Future[_Result], _Result]] = deque()
        self._collecting = False
        self._threads = self._running = 0

    async def call(self, argument: Any) -> None:
        future: asyncio.Future[_Result] = self._loop.create_future()
        if self._running == self._threads:
            threading.Thread(target=self._serve, name=self._name, daemon=True).start()
            self._threads += 1
        self._running += 1
        self._calls.put((future, contextvars.copy_context(), argument))
        task = asyncio.current_task()
        self.waiting.add(task)
        try:
            value, error = await future
        finally:
            self.waiting.remove(task)
        if error is not None:
            raise error
        if value is not None:
            await finish(value)

    def close(self) -> None:
        for _ in range(self._threads):
            self._calls.put(None)

    def _serve(self) -> None:
        while call := self._calls.get():
            future, context, argument = call
            try:
                self._results.append((future, (context.run(self._function, argument), None)))
            except BaseException as error:
                self._results.append((future, (None, error)))
            del call, argument  # an idle thread must not keep a large body alive
            if not self._collecting:
                self._collecting = True
                with suppress(RuntimeError):  # the loop has closed
                    self._loop.call_soon_threadsafe(self._collect)

    def _collect(self) -> None:
        self._collecting = False
        while self._results:
            future, result = self._results.popleft()
            self._running -= 1
            if not future.done():
                future.set_result(result)
