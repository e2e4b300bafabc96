"""What a runner has to report of its calls."""

from typing import Any

from twopool.executors.base import Result

INSTANT = 0.000_05  # seconds


class Results:
    """Instant successes with numbers in a row share one result, as if they had run back to back."""

    __slots__ = ("_began", "_first", "_next", "_results", "_seconds")

    def __init__(self) -> None:
        self._results: list[Result] = []
        self._first = self._next = 0  # of the row that may still grow
        self._began = self._seconds = 0.0

    def add(self, number: int, began: float, ended: float, report: Any) -> None:
        is_instant = report is None and (seconds := ended - began) < INSTANT
        if is_instant and number == self._next:
            self._next = number + 1
            self._seconds += seconds
            return
        self._end_row()
        if is_instant:
            self._first, self._next, self._began, self._seconds = number, number + 1, began, seconds
        else:
            self._results.append((number, 1, began, ended, report))

    def take(self) -> list[Result]:
        self._end_row()
        results, self._results = self._results, []
        return results

    def _end_row(self) -> None:
        if count := self._next - self._first:
            ended = self._began + self._seconds
            self._results.append((self._first, count, self._began, ended, None))
            self._first = self._next = 0
