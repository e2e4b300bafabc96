"""Work that outlasts a request. It goes on if the page is closed."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from contextvars import Context
from typing import Generic, TypeVar

from twopool.errors import TwopoolError

T = TypeVar("T")

log = logging.getLogger("twopool.console")

QUICK = 0.1  # seconds that a request waits, to spare a short job its progress page


class Progress:
    """What `operate` last said of its work."""

    note = unit = ""
    done = total = 0

    def step(self, text: str) -> None:
        self.note = text

    @contextmanager
    def bar(self, text: str, total: int) -> Iterator[Callable[[int], None]]:
        def advance(count: int) -> None:
            self.done, self.note = min(self.done + count, total), ""

        self.unit, self.done, self.total = text, 0, total
        yield advance


class Job(Progress, Generic[T]):
    """One call of `operate`, in a task of its own."""

    def __init__(self, work: Callable[["Job[T]"], Awaitable[T]]) -> None:
        self.began = time.time()
        self.ended: float | None = None
        self.result: T | None = None
        self.error: str | None = None
        self._task = asyncio.create_task(self._run(work), context=Context())

    async def wait(self, seconds: float | None = QUICK) -> None:
        await asyncio.wait([self._task], timeout=seconds)

    async def cancel(self) -> None:
        """It returns once the broker has back whatever the job held."""
        if not self._task.cancelling():
            self._task.cancel()
        await self.wait(None)

    async def _run(self, work: Callable[["Job[T]"], Awaitable[T]]) -> None:
        try:
            self.result = await work(self)
        except asyncio.CancelledError:
            self.error = "it was stopped"
        except (TwopoolError, OSError) as fault:
            self.error = str(fault)
        except Exception as fault:
            log.exception("a job of the console failed")
            self.error = f"the console met a {type(fault).__name__}; its log has the details"
        self.ended = time.time()
