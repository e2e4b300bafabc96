"""Which handler process gets each of a pool's runs."""

from collections import deque
from collections.abc import Iterator

from twopool.executors.base import Listener, RunnerId
from twopool.executors.packing import Work
from twopool.executors.processes.pool import ProcessPool
from twopool.executors.processes.process import HandlerProcess
from twopool.executors.run_table import Assigned
from twopool.policy.retry import Failure


class ProcessExecutor:
    """Runs go to the pool's shared processes, or each to a dedicated one of its own.

    With no `shared` processes, every run is of the second kind.
    """

    def __init__(
        self,
        runner: RunnerId,
        slots: int,
        shared: ProcessPool | None,
        dedicated: ProcessPool,
        listener: Listener,
        timeout: Failure,
        is_plain: bool,
    ) -> None:
        self._runner = runner
        self._slots = slots
        self._shared = shared
        self._dedicated = dedicated
        self._listener = listener
        self._timeout = timeout
        self._is_plain = is_plain
        self._waiting: list[Work] = []  # for a shared process
        self._isolated: deque[Work] = deque()  # for a dedicated one
        for pool in self._pools():
            pool.listeners.append(self._on_change)

    @property
    def load(self) -> int:
        return len(self._waiting) + len(self._isolated) + self._placed()

    @property
    def takes_ahead(self) -> bool:
        """A process keeps to its own share of the slots, and knows nothing of runs elsewhere."""
        if self._shared is None or self._isolated or self._waiting:
            return False
        regular = self._shared.usable[: self._shared.least]
        is_whole = len(regular) == self._shared.least
        return is_whole and all(p in regular or not each.numbers for p, each in self._assigned())

    @property
    def trouble(self) -> str | None:
        pool = self._shared or self._dedicated
        if pool.failure is None or pool.usable:
            return None
        return f"has no handler process: {pool.failure}"

    def submit(self, work: list[Work], *, isolated: bool = False) -> None:
        if isolated or self._shared is None:
            self._isolated += work
        else:
            self._waiting += work
        self.place()

    def running(self) -> dict[int, float]:
        return {n: began for _, each in self._assigned() for n, began in each.running().items()}

    def recall(self) -> None:
        for _, each in self._assigned():
            each.recall()
        unplaced = [*self._waiting, *self._isolated]
        self._waiting, self._isolated = [], deque()
        self._dedicated.wanted.pop(self, None)
        self._listener.on_returned([each.number for each in unplaced])

    def cancel(self, number: int, *, timed_out: bool) -> None:
        cause = self._timeout if timed_out else None
        for process, each in self._assigned():
            if number in each.numbers:
                process.cancel(self._runner, number, cause, self._is_plain)

    def forget(self, tokens: list[int]) -> None:
        for process, _ in self._assigned():
            process.forget(self._runner, tokens)

    def place(self) -> None:
        if self._waiting and self._shared and (usable := self._shared.usable):
            self._share_out(usable[: self._shared.least], self._shared.least)
        if self._isolated:
            self._place_isolated()

    def _share_out(self, processes: list[HandlerProcess], wanted: int) -> None:
        work = self._waiting
        loads = {process: len(self._assignment(process).numbers) for process in processes}
        even = -(-(sum(loads.values()) + len(work)) // len(loads))
        if len(processes) < wanted:  # the missing one's share must not queue behind long runs
            even = min(even, -(-self._slots // wanted))
        for process in sorted(processes, key=loads.__getitem__):
            if work and (room := even - loads[process]) > 0:
                process.submit(self._runner, work[:room])
                work = work[room:]
        self._waiting = work

    def _place_isolated(self) -> None:
        free = self._slots - self._placed()
        for process in self._dedicated.usable:
            if self._isolated and free > 0 and process.is_idle:
                self._assignment(process)
                process.submit(self._runner, [self._isolated.popleft()])
                free -= 1
        self._dedicated.wanted[self] = max(min(len(self._isolated), free), 0)
        if self._isolated:
            self._dedicated.replenish()

    def _placed(self) -> int:
        """A blocked process may not have told of the runs that ended before it blocked."""
        return sum(
            len(each.running() if process.is_stalled else each.numbers)
            for process, each in self._assigned()
        )

    def _on_change(self) -> None:
        self.place()
        self._listener.on_room()

    def _assignment(self, process: HandlerProcess) -> Assigned:
        return process.assignment(self._runner, self._listener)

    def _pools(self) -> list[ProcessPool]:
        return [self._dedicated] if self._shared is None else [self._shared, self._dedicated]

    def _assigned(self) -> Iterator[tuple[HandlerProcess, Assigned]]:
        for pool in self._pools():
            for process in pool.processes:
                if (each := process.assigned.get(self._runner)) is not None:
                    yield process, each
