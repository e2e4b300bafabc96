"""The runs that wait for nothing but a slot."""

import math
from collections import deque
from collections.abc import Callable

from twopool.pipeline.job import Job, Run


class ReadyQueue:
    """First in, first out. The queue of a route with groups overrides what concerns those."""

    def __init__(self) -> None:
        self._runs: deque[Run] = deque()

    def __len__(self) -> int:
        return len(self._runs)

    @property
    def oldest(self) -> float:
        """When the job arrived that has waited longest, or nearly so."""
        return self._runs[0].jobs[0].arrived if self._runs else math.inf

    @property
    def held_back(self) -> int:
        """How many runs wait for more than a slot."""
        return 0

    @property
    def wake_at(self) -> float:
        return math.inf

    def add(self, runs: list[Run]) -> None:
        self._runs.extend(runs)

    def put_first(self, runs: list[Run]) -> None:
        self._runs.extendleft(reversed(runs))

    def take(self, count: int, now: float) -> list[Run]:
        """Runs with so many calls at most."""
        runs = []
        while count > 0 and self._runs:
            runs.append(run := self._runs.popleft())
            if (calls := run.calls) > count:
                self._runs.appendleft(run.cut(count))
            count -= calls
        return runs

    def finished(self, runs: list[Run]) -> None:
        """Each run that was taken comes by here once, whether or not it ran."""

    def advance(self, now: float) -> None:
        """Time has passed."""

    def remove(self, unwanted: Callable[[Job], bool]) -> list[Job]:
        self._runs, removed = without(self._runs, unwanted)
        return removed

    def remove_last(self, count: int) -> list[Job]:
        """So many jobs, or more if that would cut a batch."""
        removed: list[Job] = []
        while self._runs and len(removed) < count:
            kept = self._runs[-1].calls - (count - len(removed))
            removed += reversed((self._runs[-1].cut(kept) if kept > 0 else self._runs.pop()).jobs)
        return removed[::-1]


def without(runs: deque[Run], unwanted: Callable[[Job], bool]) -> tuple[deque[Run], list[Job]]:
    """The runs that have jobs left, and the jobs that were taken out."""
    removed = [job for run in runs for job in run.jobs if unwanted(job)]
    if not (gone := set(removed)):
        return runs, removed
    for run in runs:
        run.jobs = [job for job in run.jobs if job not in gone]
    return deque(run for run in runs if run.jobs), removed
