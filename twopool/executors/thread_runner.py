"""The slots of a plain function: threads that take runs without the help of the event loop."""

import asyncio
import queue
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from contextvars import copy_context
from typing import Any

from twopool.executors.base import Result
from twopool.executors.calls import Call, Messages
from twopool.executors.packing import Work
from twopool.executors.results import Results
from twopool.executors.run_table import NOT_BEGUN, RECALLED, Cells, slot_cells
from twopool.handler import finish, is_finished

_Ended = tuple[Work, float, float, Messages, BaseException | None]


class ThreadRunner:
    """A thread cannot be cancelled, so another takes its slot until its run ends."""

    def __init__(
        self,
        function: Callable[[Any], object],
        call: Call,
        slots: int,
        cells: "Cells[float]",
        report: Callable[[list[Result]], None],
        now: Callable[[], float],
        name: str,
    ) -> None:
        self._loop = asyncio.get_running_loop()
        self._function = function
        self._call = call
        self._slots = slots
        self._cells = cells
        self._report = report
        self._now = now
        self._name = name
        self._context = copy_context()
        self._queue: queue.SimpleQueue[Work | None] = queue.SimpleQueue()
        self._ended: deque[_Ended] = deque()
        self._free_cells = slot_cells(cells)
        self._threads: set[int] = set()  # the cells of those that count as slots
        self._cancelled: set[int] = set()
        self._awaited: dict[int, Future[BaseException | None]] = {}
        self._unreported = 0
        self._is_collecting = False

    def submit(self, work: list[Work]) -> None:
        for each in work:
            self._queue.put(each)
        self._unreported += len(work)
        self._add_threads()

    def cancel(self, number: int, timed_out: bool) -> bool:
        for cell in self._threads:
            if self._cells[cell] == number:
                self._threads.remove(cell)
                self._cancelled.add(number)
                if awaited := self._awaited.get(number):
                    awaited.cancel()
                self._add_threads()
                return True
        return False

    def close(self) -> None:
        self._cells[RECALLED] = float("inf")
        for _ in self._threads:
            self._queue.put(None)
        self._call.close()

    def _add_threads(self) -> None:
        wanted = min(self._slots, self._unreported - len(self._cancelled))
        while len(self._threads) < wanted and self._free_cells:
            self._threads.add(cell := self._free_cells.pop())
            threading.Thread(None, self._serve, self._name, [cell], daemon=True).start()

    def _serve(self, cell: int) -> None:
        while cell in self._threads and (work := self._queue.get()):
            self._ended.append(self._run(cell, work))
            del work  # an idle thread must not keep a large body alive
            if not self._is_collecting:
                self._is_collecting = True
                self._tell(self._collect)
        self._tell(self._free, cell)

    def _run(self, cell: int, work: Work) -> _Ended:
        cells, number, error = self._cells, work.number, None
        cells[cell + 1] = began = self._now()
        cells[cell] = number
        if number <= cells[RECALLED]:
            cells[cell] = -number
            return work, NOT_BEGUN, began, [], None
        messages = self._call.unpack.messages(work)
        try:
            error = self._context.copy().run(self._call_with, number, messages)
        except BaseException as raised:  # SystemExit is a failure too
            error = raised
        cells[cell] = -number
        return work, began, self._now(), messages, error

    def _call_with(self, number: int, messages: Messages) -> BaseException | None:
        given = messages[0] if self._call.is_direct else self._call.argument(messages)
        if given is None or (returned := self._function(given)) is None or is_finished(returned):
            return None
        # A plain decorator may hide an async function.
        self._awaited[number] = asyncio.run_coroutine_threadsafe(_error_of(returned), self._loop)
        try:
            return self._awaited[number].result()
        finally:
            del self._awaited[number]

    def _tell(self, callback: Callable[..., None], *arguments: int) -> None:
        with suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(callback, *arguments)

    def _free(self, cell: int) -> None:
        self._free_cells.append(cell)
        self._add_threads()

    def _collect(self) -> None:
        self._is_collecting = False
        results = Results()
        for _ in range(count := len(self._ended)):
            work, began, ended, messages, error = self._ended.popleft()
            number = work.number
            is_void, report = not messages or number in self._cancelled, None
            is_success = not is_void and error is None and messages[0].failure is None
            if not (is_success and self._call.is_simple):
                self._cancelled.discard(number)
                report = self._call.report(work, messages, error, is_void)
            results.add(number, began, ended, report)
        self._unreported -= count
        self._report(results.take())


async def _error_of(returned: object) -> BaseException | None:
    try:
        await finish(returned)
    except BaseException as error:  # out of a task, SystemExit would end the event loop
        return error
    return None
