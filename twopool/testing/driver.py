"""Running a virtual loop from blocking code, one stretch at a time."""

import asyncio
import math
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import TypeVar

from twopool.errors import ConfigError
from twopool.testing.virtual import VirtualLoop

T = TypeVar("T")


class Driver:
    """It uses the caller's thread, until it is called from an async test, whose loop has that."""

    def __init__(self, loop: VirtualLoop) -> None:
        self._loop = loop
        self._thread: ThreadPoolExecutor | None = None
        self._is_open = False

    def __enter__(self) -> None:
        self._is_open = not self._loop.is_closed()

    def run_until(self, is_done: Callable[[], bool], limit_ms: float = math.inf) -> None:
        self._check()
        with suppress(RuntimeError):
            asyncio.get_running_loop()
            self._thread = self._thread or ThreadPoolExecutor(1, "twopool harness")
        if self._thread is None:
            self._loop.run_until(is_done, limit_ms)
        else:
            self._thread.submit(self._loop.run_until, is_done, limit_ms).result()

    def call(self, work: Callable[[], Awaitable[T]]) -> T:
        self._check()
        task = self._loop.create_task(self._loop.watch(work))
        self.run_until(task.done)
        return task.result()

    def __exit__(self, *_: object) -> None:
        tasks = asyncio.all_tasks(self._loop)
        for task in tasks:
            task.cancel()
        self._loop.watched |= tasks
        self.run_until(lambda: all(task.done() for task in tasks), self._loop.ms + 60_000)
        self.call(self._loop.shutdown_asyncgens)
        self._is_open = False
        self._loop.close()
        if self._thread is not None:
            self._thread.shutdown()

    def _check(self) -> None:
        if not self._is_open:
            raise ConfigError("the harness is not open: use it inside one `with` block")
        if self._loop.is_running():
            raise ConfigError("a handler cannot drive the harness: publish with the app instead")
