"""The side of an executor that holds the user's code, in whichever process that is."""

import asyncio
from collections.abc import Callable, Sequence
from typing import Any, cast

from twopool.bodies.decode import decode_json
from twopool.clock import Clock
from twopool.executors.application import Application
from twopool.executors.base import ParkFacts, Result, RunnerId
from twopool.executors.calls import AsyncFunction, Call, KeyCall, Unpacker
from twopool.executors.hooks import Parked, ParkHooks
from twopool.executors.packing import Packed
from twopool.executors.run_table import Cells
from twopool.executors.task_runner import TaskRunner
from twopool.executors.thread_runner import ThreadRunner
from twopool.executors.threads import Threads
from twopool.headers import QueueRole, Reason
from twopool.log_limit import enable_loggers
from twopool.loop_budget import LoopBudget
from twopool.message import PoolContext
from twopool.observe import tracing
from twopool.policy.keys import route_key_reader
from twopool.run_scope import scoped
from twopool.topology.names import Names

Runner = TaskRunner | ThreadRunner
Wrapper = Callable[[RunnerId | None, AsyncFunction], AsyncFunction]  # None stands for a hook


class Host:
    """An application's runners and hooks, while its lifespan lasts."""

    def __init__(
        self,
        application: Application,
        state: object,
        stop_flag: Sequence[float],
        clock: Clock,
        wrap: Wrapper | None = None,
    ) -> None:
        self.runners: dict[RunnerId, Runner] = {}
        self.hooks = ParkHooks(application.hooks, lambda hook: wrap(None, hook) if wrap else hook)
        self._application = application
        self._state = state
        self._stop_flag = stop_flag
        self._now = clock.monotonic
        self._wrap = wrap
        self._names = Names(application.config.namespace)
        self._unpackers: dict[tuple[str, QueueRole], Unpacker] = {}
        self._threads: list[Threads] = []
        self._secondary_budget = LoopBudget()  # all secondary pools share one
        enable_loggers()

    def open(
        self,
        runner: RunnerId,
        slots: int,
        cells: "Cells[float]",
        report: Callable[[list[Result]], None],
    ) -> Runner:
        route, pool, reads_keys = runner
        handler, unpack = self._application.handlers[route], self._unpacker(route, pool)
        common = (slots, cells, report, self._now)
        budget = self._secondary_budget if pool is QueueRole.SECONDARY else LoopBudget()
        call = Call(route, pool, unpack, handler.batch)
        made: Runner
        if reads_keys:
            keys = KeyCall(
                route, pool, unpack, route_key_reader(self._application.config, route, handler.key)
            )
            made = TaskRunner(keys.read_key, keys, *common, budget)
        elif handler.is_async or self._wrap or tracing.is_on():
            made = TaskRunner(self._awaitable(runner), call, *common, budget)
        else:
            made = ThreadRunner(scoped(handler.function), call, *common, _thread_name(runner))
        self.runners[runner] = made
        return made

    def forget(self, runner: RunnerId, tokens: list[int]) -> None:
        validated = self._unpacker(runner.route, runner.pool).validated
        for token in tokens:
            validated.pop(token, None)

    def parked(self, route: str, pool: QueueRole, packed: Packed, facts: ParkFacts) -> None:
        context = PoolContext(pool, self._state, decode_json, self._stop_flag)
        message = Unpacker(context).message(packed)
        reason, error, attempts = facts
        self.hooks.tell(Parked(route, message, Reason(reason), error, attempts))

    def run_of(self, task: "asyncio.Task[Any] | None") -> tuple[str, str, float] | None:
        """The handler and route whose run this task is, and for how much longer it may go on."""
        for (route, _, _), runner in list(self.runners.items()):
            if task and isinstance(runner, TaskRunner) and (began := runner.began(task)):
                timeout = self._application.config.routes[route].timeout
                return self._application.handlers[route].name, route, began + timeout - self._now()
        return None

    def close(self) -> None:
        for closable in (*self.runners.values(), self.hooks, *self._threads):
            closable.close()

    def _unpacker(self, route: str, pool: QueueRole) -> Unpacker:
        context = PoolContext(pool, self._state, self._application.decoders[route], self._stop_flag)
        return self._unpackers.setdefault((route, pool), Unpacker(context))

    def _awaitable(self, runner: RunnerId) -> AsyncFunction:
        handler, names = self._application.handlers[runner.route], self._names
        threads = (
            None if handler.is_async else Threads(scoped(handler.function), _thread_name(runner))
        )
        function = tracing.handling(
            threads.call if threads else cast(AsyncFunction, scoped(handler.function)),
            runner.route,
            runner.pool,
            namespace=names.namespace,
            queue=names.queue(runner.route, runner.pool),
            urls=self._application.settings.urls,
        )
        if self._wrap is not None:
            function = self._wrap(runner, function)
        if threads is None:
            return function
        self._threads.append(threads)
        return threads.joined(function)


def _thread_name(runner: RunnerId) -> str:
    return f"twopool {runner.route} {runner.pool}"
