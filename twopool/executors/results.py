"""What a runner has to report of its calls."""

from typing import Any

from twopool.executors.base import Result

INSTANT = 0.000_05  # seconds


class Results:
    """Instant calls in a row that end alike share one result, as if they had run back to back."""

    __slots__ = ("_began", "_first", "_next", "_report", "_results", "_seconds")

    def __init__(self) -> None:
        self._results: list[Result] = []
        self._first = self._next = 0  # of the row that may still grow
        self._began = self._seconds = 0.0
        self._report: Any = None

    def add(self, number: int, began: float, ended: float, report: Any) -> None:
        seconds = ended - began
        if seconds < INSTANT and number == self._next and report == self._report:
            self._next = number + 1
            self._seconds += seconds
            return
        self._end_row()
        if seconds < INSTANT:
            self._first, self._next, self._report = number, number + 1, report
            self._began, self._seconds = began, seconds
        else:
            self._results.append((number, 1, began, ended, report))

    def take(self) -> list[Result]:
        self._end_row()
        results, self._results = self._results, []
        return results

    def _end_row(self) -> None:
        if count := self._next - self._first:
            ended = self._began + self._seconds
            self._results.append((self._first, count, self._began, ended, self._report))
            self._first = self._next = 0
