"""Stage 4: slots and timeouts, over any executor."""

import logging
import math
from collections.abc import Callable

from twopool.clock import Clock
from twopool.executors.base import Executors, Result, RunnerId
from twopool.executors.packing import Work
from twopool.log_limit import LogLimit
from twopool.pipeline.job import Run, count_calls
from twopool.policy.retry import Failure

log = logging.getLogger("twopool.worker")

# A trip to the executor takes longer than a quick handler, so that is given its next runs early.
AHEAD = 0.01  # seconds of work, for each trip that a run makes before it can begin
MOST_AHEAD = 5000
LONGEST_AHEAD = 0.05  # a run that has not begun by then is taken back

Runs = Callable[[list[Run]], None]


class Execution:
    """The runs that an executor has. Each leaves once: it has ended, or it is returned."""

    def __init__(
        self, executors: Executors, runner: RunnerId, slots: int, timeout: float, clock: Clock
    ) -> None:
        self.runs: dict[int, Run] = {}  # by number; a series by that of its first call
        self.overdue: dict[int, Run] = {}  # given up on, and still going
        self.on_runs_ended: Runs = lambda _: None
        self.on_runs_returned: Runs = lambda _: None
        self.on_overdue_ended: Runs = lambda _: None
        self.on_change: Callable[[], None] = lambda: None
        self.trips = 1
        self._slots = slots
        self._timeout = timeout
        self._now = clock.monotonic
        self._number = 1  # of the next call
        self._series: set[int] = set()  # the numbers of those among `runs`
        self._timing_out: set[int] = set()
        self._mean = math.inf  # seconds, of recent runs
        self._ahead = 0
        self._is_ahead = False
        self._busy = self._busy_since = 0.0
        self._route = runner.route
        self._extra = {"route": runner.route, "pool": runner.pool.value}
        self._faults = LogLimit(log, f"{runner.route} failed", self._extra)
        self.executor = executors.open(runner, slots, self)

    @property
    def busy_slots(self) -> int:
        return min(count_calls(list(self.runs.values())), self._slots)

    def room(self, *, ahead: bool) -> int:
        extra = self._ahead if ahead and self._ahead and self.executor.takes_ahead else 0
        return max(self._slots + extra - self.executor.load, 0)

    def start(self, runs: list[Run]) -> None:
        if not runs:
            return
        now = self._count_busy_time()
        shared: list[Work] = []
        isolated: list[Work] = []
        for run in runs:
            run.sent, jobs, number = now, run.jobs, self._number
            self.runs[number] = run
            if run.is_series:
                shared += [Work(j.delivery, j.extras(), n) for n, j in enumerate(jobs, number)]
                self._series.add(number)
                self._number += len(jobs)
            else:
                work = Work(jobs[0].delivery, jobs[0].extras(), number)
                if len(jobs) > 1:
                    work.others = [job.pack() for job in jobs[1:]]
                (isolated if run.is_isolated else shared).append(work)
                self._number += 1
        self._is_ahead |= self._ahead > 0
        if shared:
            self.executor.submit(shared)
        if isolated:
            self.executor.submit(isolated, isolated=True)

    def tick(self, now: float) -> None:
        oldest = self.runs.get(min(self.runs, default=0))
        if oldest is None or now - oldest.sent < min(LONGEST_AHEAD, self._timeout):
            return
        if not self._is_ahead and now - oldest.sent < self._timeout:
            return
        self._split_series()
        running = self.executor.running()
        for number, began in running.items():
            run = self.runs.get(number)
            if run and now - max(began, run.sent) >= self._timeout:
                self._time_out(number, run, began)
        stale = now - LONGEST_AHEAD
        if any(run.sent < stale and n not in running for n, run in self.runs.items()):
            self.recall()

    def recall(self) -> None:
        """Take back what waits in the executor, where no other slot or worker could run it."""
        if self._is_ahead or self.executor.trouble:
            self._is_ahead, self._ahead, self._mean = False, 0, math.inf
            self.executor.recall()

    def cut_short(self) -> list[Run]:
        """Cancel and return all runs. The result is those that had begun."""
        self.executor.recall()
        running = self.executor.running()
        self._split_series()
        runs = self._take(sorted(self.runs))
        self.overdue |= runs
        for number, run in runs.items():
            run.was_cut = number in running
            self.executor.cancel(number, timed_out=False)
        self.on_runs_returned(list(runs.values()))
        return [run for run in runs.values() if run.was_cut]

    def take_busy_time(self) -> float:
        """Seconds in which there was any run, since the last call."""
        self._count_busy_time()
        busy, self._busy = self._busy, 0.0
        return busy

    def close(self) -> None:
        self.runs.clear()
        self._series.clear()
        self.overdue.clear()
        self._faults.flush()

    def on_ended(self, results: list[Result]) -> None:
        self._count_busy_time()
        ended: list[Run] = []
        late: list[int] = []
        for number, count, began, ended_at, report in results:
            after, each = number + count, (ended_at - began) / count
            while number < after:
                calls = 1
                if run := self._take_calls(number, after - number):
                    calls = run.calls
                    run.began, run.ended = began, began + each * calls
                    if report is not None:
                        _read_report(run, report)
                    ended.append(run)
                else:
                    late.append(number)
                number, began = number + calls, began + each * calls
        self._end_overdue(late)
        if ended:
            if self._timing_out:
                self._timing_out.intersection_update(self.runs)
            self._follow_pace(count_calls(ended), sum([run.ended - run.began for run in ended]))
            self.on_runs_ended(ended)
        else:
            self.on_change()

    def on_returned(self, numbers: list[int]) -> None:
        self._end_overdue(numbers)
        if runs := self._take(numbers):
            self.on_runs_returned(list(runs.values()))

    def on_cancelled(self, number: int) -> None:
        for run in self._take([number]).values():
            self.overdue[number] = run
            self._fail(run, Failure.timeout(self._timeout))

    def on_killed(self, numbers: list[int], cause: Failure | None) -> None:
        """With no culprit known, each runs again alone, and a batch that crashed does in halves."""
        self._end_overdue(numbers)
        again = []
        for run in self._take(numbers).values():
            run.began = run.began or run.sent
            if cause is not None and not (cause.crashed and len(run.jobs) > 1):
                self._fail(run, cause)
            else:
                run.is_isolated = run.was_cut = True
                run.must_split = cause is not None
                again.append(run)
        if again:
            self.on_runs_returned(again)

    def on_room(self) -> None:
        self.on_change()

    def _time_out(self, number: int, run: Run, began: float) -> None:
        if number not in self._timing_out:
            self._timing_out.add(number)
            run.began = began
            self.executor.cancel(number, timed_out=True)

    def _fail(self, run: Run, failure: Failure) -> None:
        run.ended, self._ahead = self._now(), 0
        run.failures = dict.fromkeys(run.jobs, failure._replace(company=len(run.jobs)))
        if self._faults.is_news(failure.text):
            extra = self._extra | run.jobs[0].about()
            log.error("%s failed: %s", self._route, failure.text, extra=extra)
        self.on_runs_ended([run])

    def _take(self, numbers: list[int]) -> dict[int, Run]:
        self._count_busy_time()
        self._split_series()
        self._timing_out.difference_update(numbers)
        return {number: self.runs.pop(number) for number in numbers if number in self.runs}

    def _take_calls(self, number: int, most: int) -> Run | None:
        """The run of this call, with at `most` so many calls if it is a series."""
        if number not in self.runs:
            self._split_series()
        run = self.runs.pop(number, None)
        if run is not None and run.is_series:
            self._series.remove(number)
            if run.calls > most:
                self.runs[number + most] = run.cut(most)
                self._series.add(number + most)
        return run

    def _split_series(self) -> None:
        """So that each call can be found by its number."""
        for first in self._series:
            self.runs.update(enumerate(self.runs[first].split(), first))
        self._series.clear()

    def _end_overdue(self, numbers: list[int]) -> None:
        if late := [self.overdue.pop(number) for number in numbers if number in self.overdue]:
            self.on_overdue_ended(late)

    def _follow_pace(self, count: int, seconds: float) -> None:
        """One quick run proves little, so the number ahead grows only with the runs seen."""
        mean = seconds / count
        self._mean = mean if self._mean == math.inf else self._mean * 0.7 + mean * 0.3
        ahead = AHEAD * self.trips
        fitting = int(ahead / max(self._mean, ahead / MOST_AHEAD))
        self._ahead = min(fitting, self._ahead + count)
        self._is_ahead &= bool(self.runs)

    def _count_busy_time(self) -> float:
        now = self._now()
        if self.runs:
            self._busy += now - self._busy_since
        self._busy_since = now
        return now


def _read_report(run: Run, report: object) -> None:
    if not isinstance(report, dict):
        run.report = report
    elif run.is_series:
        run.failures = dict.fromkeys(run.jobs, Failure(*report[0]))
    else:
        run.failures = {run.jobs[index]: Failure(*fields) for index, fields in report.items()}
