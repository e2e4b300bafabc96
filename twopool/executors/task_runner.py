"""The slots of an async function: long-lived tasks that take runs, one after another."""

import asyncio
from collections import deque
from collections.abc import Callable
from contextvars import copy_context

from twopool.executors.base import Result
from twopool.executors.calls import AsyncFunction, Call
from twopool.executors.packing import Work
from twopool.executors.results import Results
from twopool.executors.run_table import NOT_BEGUN, RECALLED, Cells, slot_cells
from twopool.handler import finish
from twopool.loop_budget import LoopBudget
from twopool.observe.tracing import TIMED_OUT

Task = asyncio.Task[None]


class TaskRunner:
    """A run costs no task or timer of its own. Results are reported once a turn of the loop."""

    def __init__(
        self,
        function: AsyncFunction,
        call: Call,
        slots: int,
        cells: "Cells[float]",
        report: Callable[[list[Result]], None],
        now: Callable[[], float],
        budget: LoopBudget,
    ) -> None:
        self._loop = asyncio.get_running_loop()
        self._function = function
        self._call = call
        self._slots = slots
        self._cells = cells
        self._report = report
        self._now = now
        self._budget = budget
        self._context = copy_context()
        self._queue: deque[Work] = deque()
        self._results = Results()
        self._is_reporting = False
        self._free_cells = slot_cells(cells)
        self._tasks: dict[Task, int] = {}  # and the cell of each
        self._cancelled: set[Task] = set()  # they no longer count as slots
        self._resting: list[asyncio.Future[None]] = []
        self._is_waking = False

    def submit(self, work: list[Work]) -> None:
        self._queue.extend(work)
        self._wake()

    def cancel(self, number: int, timed_out: bool) -> bool:
        """Whether that run was going on. Its slot is replaced, since it may never end."""
        for task, cell in self._tasks.items():
            if self._cells[cell] == number:
                self._cancelled.add(task)
                task.cancel(TIMED_OUT if timed_out else None)
                self._wake()
                return True
        return False

    def began(self, task: "asyncio.Task[object]") -> float | None:
        """When the run began that this task is busy with."""
        cell = self._tasks.get(task)  # type: ignore[arg-type]
        return self._cells[cell + 1] if cell and self._cells[cell] > 0 else None

    def close(self) -> None:
        self._queue.clear()
        self._cancelled.update(self._tasks)
        for task in self._tasks:
            task.cancel()
        self._call.close()

    def _wake(self) -> None:
        if self._is_waking or not self._queue:
            return
        active = len(self._tasks) - len(self._cancelled) - len(self._resting)
        if active >= self._slots:
            return
        self._is_waking = True
        if self._budget.is_spent(self._now()):
            self._budget.then(self._wake_more)
            return
        # One slot can drain the queue if the function never awaits. If it does, they double.
        for _ in range(min(self._slots - active, len(self._queue), active or 1)):
            if self._resting:
                if not (woken := self._resting.pop()).cancelled():  # user code may cancel any task
                    woken.set_result(None)
            elif self._free_cells:
                self._add_slot(self._free_cells.pop())
            else:
                self._is_waking = False
                return
        self._loop.call_soon(self._wake_more)

    def _wake_more(self) -> None:
        self._is_waking = False
        self._wake()

    def _add_slot(self, cell: int) -> None:
        task = self._loop.create_task(self._serve(cell), context=self._context.copy())
        task.add_done_callback(self._remove_slot)
        self._tasks[task] = cell

    def _remove_slot(self, task: Task) -> None:
        self._cancelled.discard(task)
        self._free_cells.append(self._tasks.pop(task))
        self._wake()
        if not task.cancelled():
            task.result()

    async def _serve(self, cell: int) -> None:
        """Every message comes by here, so a lone one that succeeds costs few calls."""
        task, queue, cells, now = asyncio.current_task(), self._queue, self._cells, self._now
        call, function, budget, context = self._call, self._function, self._budget, self._context
        unpack, is_simple, is_direct = call.unpack, call.is_simple, call.is_direct
        assert task is not None
        await asyncio.sleep(0)  # an eager task would begin before it is listed
        began = now()
        while task not in self._cancelled:
            if not queue or (began > budget.ends and budget.is_spent(began)):
                await self._rest()
                began = now()
                continue
            work, report = queue.popleft(), None
            number = work.number + 0.0  # as the cells hold it
            cells[cell + 1], cells[cell] = began, number
            if number <= cells[RECALLED]:
                began = NOT_BEGUN
            else:
                error = None
                messages = [unpack.message(work)] if is_simple else unpack.messages(work)
                try:
                    given = messages[0] if is_direct else call.argument(messages)
                    if given is not None and (returned := await function(given)) is not None:
                        await finish(returned)
                except BaseException as raised:  # SystemExit and CancelledError are failures too
                    error = raised
                if not is_simple or error is not None or messages[0].failure is not None:
                    report = call.report(work, messages, error, task in self._cancelled)
                del messages  # free the bodies
                given = returned = error = None
            cells[cell] = -number
            self._results.add(work.number, began, ended := now(), report)
            began = ended
            del work
            if not self._is_reporting:
                self._is_reporting = True
                self._loop.call_soon(self._flush)
            # A context variable that a handler left set must not reach the next message.
            if task.cancelling() or copy_context() != context:
                return

    async def _rest(self) -> None:
        woken = self._loop.create_future()
        self._resting.append(woken)
        if self._queue:
            self._loop.call_soon(self._wake)
        try:
            await woken
        finally:
            if woken.cancelled() and woken in self._resting:
                self._resting.remove(woken)

    def _flush(self) -> None:
        self._is_reporting = False
        self._report(self._results.take())
