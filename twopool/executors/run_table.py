"""What each slot is running, in memory that a handler process shares with the main one.

It can be read while that process is blocked, and after it has died.
"""

import asyncio
import math

from twopool.executors.base import Listener, Result

SPARE = 100  # cells beyond the slots, for runs that go on after they were cancelled
RECALLED = 0  # the cell of the highest number that may no longer begin
NOT_BEGUN = -math.inf  # in a result, in place of the time when it began
_SETTLE = 0.002  # by then, a slot that missed a recall has shown its run in the table

Cells = memoryview  # of doubles


def size_of(slots: int) -> int:
    """In cells. Each slot has two: its run's number, negative once ended, and when that began."""
    return 1 + 2 * (slots + SPARE)


def slot_cells(cells: "Cells[float]") -> list[int]:
    return list(range(len(cells) - 2, 0, -2))


class Assigned:
    """The runs that one runner was given and has not reported, as the main process sees them."""

    def __init__(self, cells: "Cells[float]", listener: Listener) -> None:
        self.numbers: set[int] = set()
        self.cancelled: dict[int, float] = {}  # still going; and when each was cancelled
        self.listener = listener
        self._cells = cells
        self._is_recalling = False

    def running(self) -> dict[int, float]:
        cells = self._cells.tolist()
        pairs = zip(map(int, cells[1::2]), cells[2::2], strict=True)
        return {number: began for number, began in pairs if number in self.numbers}

    def begun(self) -> list[int]:
        newest = max(map(abs, self._cells.tolist()[1::2]))
        return sorted(number for number in self.numbers if number <= newest)

    def recall(self) -> None:
        if self.numbers and not self._is_recalling:
            self._is_recalling = True
            self._cells[RECALLED] = max(self.numbers)
            asyncio.get_running_loop().call_later(_SETTLE, self._take_back)

    def on_cancelled(self, number: int) -> None:
        if number in self.numbers:
            self.numbers.remove(number)
            self.cancelled[number] = asyncio.get_running_loop().time()
            self.listener.on_cancelled(number)

    def on_results(self, results: list[Result]) -> None:
        ended, returned = [], []
        for result in results:
            number, count, began, _, _ = result
            if began == NOT_BEGUN:
                returned.append(number)
                continue
            ended.append(result)
            self.numbers.difference_update(numbers := range(number, number + count))
            for each in numbers if self.cancelled else ():
                self.cancelled.pop(each, None)
        self._return(returned)
        self.listener.on_ended(ended)

    def _take_back(self) -> None:
        self._is_recalling = False
        waiting = self.numbers.difference(self.begun())
        self._return(sorted(number for number in waiting if number <= self._cells[RECALLED]))

    def _return(self, numbers: list[int]) -> None:
        if numbers := [number for number in numbers if number in self.numbers]:
            self.numbers.difference_update(numbers)
            self.listener.on_returned(numbers)
