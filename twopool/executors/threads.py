"""Awaiting a plain function: for hooks, and for a handler that runs inside an async wrapper.

`ThreadPoolExecutor` would join a hung thread at exit.
"""

import asyncio
import contextvars
import queue
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from twopool.executors.calls import AsyncFunction
from twopool.handler import finish

_Returned = asyncio.Future[list[Any]]  # the value or the error; a list, so that it can be emptied


class Threads:
    """As many threads as there are calls at once."""

    def __init__(self, function: Callable[[Any], object], name: str) -> None:
        self._loop = asyncio.get_running_loop()
        self._function = function
        self._name = name
        self._calls: queue.SimpleQueue[tuple[_Returned, contextvars.Context, Any] | None]
        self._calls = queue.SimpleQueue()
        self._abandoned: dict[object, _Returned] = {}  # by the task that was cancelled
        self._threads = self._running = 0

    async def call(self, argument: Any) -> None:
        returned: _Returned = self._loop.create_future()
        if self._running == self._threads:
            threading.Thread(target=self._serve, name=self._name, daemon=True).start()
            self._threads += 1
        self._running += 1
        self._calls.put((returned, contextvars.copy_context(), argument))
        try:
            outcome = await asyncio.shield(returned)
        except asyncio.CancelledError:
            self._abandoned[task := asyncio.current_task()] = returned
            returned.add_done_callback(lambda _: self._abandoned.pop(task, None))
            raise
        if len(outcome) > 1:
            raise outcome.pop()
        await finish(outcome.pop())

    def joined(self, wrapped: AsyncFunction) -> AsyncFunction:
        """`wrapped` ends when it is cancelled. This ends only once its thread is done too."""

        async def join(argument: Any) -> None:
            try:
                await wrapped(argument)
            finally:
                if returned := self._abandoned.get(asyncio.current_task()):
                    await asyncio.shield(returned)

        return join

    def close(self) -> None:
        for _ in range(self._threads):
            self._calls.put(None)

    def _serve(self) -> None:
        while call := self._calls.get():
            returned, context, argument = call
            try:
                outcome = [context.run(self._function, argument)]
            except BaseException as error:
                outcome = [None, error]
            with suppress(RuntimeError):  # the loop has closed
                self._loop.call_soon_threadsafe(self._end, returned, outcome)
            del call, argument, returned, outcome  # an idle thread must not keep a body alive

    def _end(self, returned: _Returned, outcome: list[Any]) -> None:
        self._running -= 1
        returned.set_result(outcome)
