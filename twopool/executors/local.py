"""Running handlers in the worker's own process: for `app.run()`, the harness and debuggers."""

from array import array
from collections.abc import Callable
from contextlib import AsyncExitStack
from typing import Any

from twopool.clock import Clock
from twopool.executors import run_table
from twopool.executors.application import Application
from twopool.executors.base import Listener, ParkFacts, RunnerId
from twopool.executors.host import Host, Wrapper
from twopool.executors.packing import Packed, Work
from twopool.executors.run_table import Assigned
from twopool.executors.watchdog import Watchdog
from twopool.headers import QueueRole
from twopool.observe import report
from twopool.observe.report import Report


class LocalExecutors:
    """Nothing here can be killed, so a run that will not end is left to go on."""

    host: Host

    def __init__(
        self,
        application: Application,
        clock: Clock,
        *,
        watchdog: Callable[[Host], Watchdog] | None = Watchdog,
        wrap: Wrapper | None = None,
    ) -> None:
        self.handlers = application.describe()
        self._application = application
        self._clock = clock
        self._make_watchdog = watchdog
        self._watchdog: Watchdog | None = None
        self._wrap = wrap
        self._stop_flag = [0]

    async def __aenter__(self) -> None:
        async with AsyncExitStack() as stack:
            state = await stack.enter_async_context(self._application.lifespan())
            self.host = Host(self._application, state, self._stop_flag, self._clock, self._wrap)
            stack.callback(self.host.close)
            if self._make_watchdog is not None:
                self._watchdog = stack.enter_context(self._make_watchdog(self.host))
            self._resources = stack.pop_all()

    async def __aexit__(self, *error: Any) -> None:
        await self._resources.__aexit__(*error)

    def open(self, runner: RunnerId, slots: int, listener: Listener) -> "LocalExecutor":
        return LocalExecutor(self.host, runner, slots, listener)

    def parked(self, route: str, pool: QueueRole, message: Packed, facts: ParkFacts) -> None:
        if self._application.hooks:
            self.host.parked(route, pool, message, facts)

    def begin_stop(self) -> None:
        self._stop_flag[0] = 1

    async def finish_hooks(self) -> None:
        await self.host.hooks.finish()

    def health(self) -> Report:
        blocked = self._watchdog.blocked_for if self._watchdog else 0
        stuck = [f"the event loop has been blocked for {blocked:.0f} s"]
        return Report({}, [], stuck if blocked > report.STALLED_AFTER else [])


class LocalExecutor:
    """One runner, called directly."""

    def __init__(self, host: Host, runner: RunnerId, slots: int, listener: Listener) -> None:
        cells: Any = memoryview(array("d", [0] * run_table.size_of(slots)))
        self._host = host
        self._id = runner
        self._slots = slots
        self._assigned = Assigned(cells, listener)
        self._runner = host.open(runner, slots, cells, self._assigned.on_results)
        self.running = self._assigned.running
        self.recall = self._assigned.recall

    @property
    def load(self) -> int:
        return len(self._assigned.numbers) + self._lost_slots

    @property
    def takes_ahead(self) -> bool:
        return not self._lost_slots

    @property
    def trouble(self) -> str | None:
        if self._lost_slots < self._slots:
            return None
        return f"is stuck: {len(self._assigned.cancelled)} runs hang past their timeout"

    @property
    def _lost_slots(self) -> int:
        """Past so many runs that hang, no more threads or tasks are risked."""
        return max(len(self._assigned.cancelled) - run_table.SPARE, 0)

    def submit(self, work: list[Work], *, isolated: bool = False) -> None:
        self._assigned.numbers.update([each.number for each in work])
        self._runner.submit(work)

    def cancel(self, number: int, *, timed_out: bool) -> None:
        if self._runner.cancel(number, timed_out):
            self._assigned.on_cancelled(number)

    def forget(self, tokens: list[int]) -> None:
        self._host.forget(self._id, tokens)
