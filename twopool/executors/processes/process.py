"""One handler process, as the main process sees it: its runs, its health, and its end."""

import asyncio
import logging
import math
import signal
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from twopool.executors.base import Listener, Result, RunnerId
from twopool.executors.packing import Work, encode_in_parts
from twopool.executors.processes.child import ABOUT_TO_BE_KILLED, OUT_OF_MEMORY
from twopool.executors.processes.launcher import Forked, describe_ending
from twopool.executors.processes.layout import SharedMemory
from twopool.executors.run_table import Assigned
from twopool.headers import QueueRole
from twopool.policy.retry import Failure

log = logging.getLogger("twopool.worker")

PING_AFTER = 0.2  # seconds of silence from a process that has runs
STALLED_AFTER = 0.8  # more seconds with no answer: its event loop is blocked
CANCEL_WAIT = {False: 5.0, True: 0.2}  # for a cancelled run to end: an async one, a plain one
STOP_WAIT = 1.5  # for a process to begin its stop, and for one with a hung run to finish it
IDLE_STOP_WAIT = 30.0  # for a process that is no longer needed to leave its lifespan
ABSENT_FOR = 30.0  # a process that long neither runs nor reports the runs that it has is killed
SPANS_WAIT = 0.5  # for a process that traces to export its spans, before it is killed

RunId = tuple[RunnerId, int]


class HandlerProcess:
    """It is retired when it has a run that will not end, and killed once its other runs have."""

    def __init__(
        self,
        forked: Forked,
        pool: QueueRole,
        slots: Mapping[RunnerId, int],
        max_memory: int | None,
        is_shared: bool,
        on_change: Callable[[], None],
    ) -> None:
        self.forked = forked
        self.assigned: dict[RunnerId, Assigned] = {}
        self.is_ready = self.is_stalled = self.is_retired = self.is_stopping = False
        self.metrics = b""  # the application's own, as last sent
        self.awaited: dict[str, asyncio.Future[None]] = {}  # answers, by name
        self._loop = asyncio.get_running_loop()
        self.started_at = self.used_at = self._heard_at = self._loop.time()
        self._pinged_at: float | None = None
        self._running_at = -math.inf  # when it was last seen idle, or busy with a run
        self._ids = list(slots)
        self._indexes = {runner: index for index, runner in enumerate(slots)}
        self._memory = SharedMemory(forked.memory, slots)
        self._max_memory = max_memory
        self._is_shared = is_shared
        self._on_change = on_change
        self._send = forked.pipe.send
        self._cancelling: dict[RunId, Failure | None] = {}  # not answered yet
        self._plain: set[RunnerId] = set()
        self._killed_for: dict[RunId, Failure | None] = {}
        self._was_killed = self._is_tracing = self._is_too_large = False
        self._stop_deadline: asyncio.TimerHandle | None = None
        forked.pipe.handle = self._hear
        layout = [(runner.route, runner.reads_keys, count) for runner, count in slots.items()]
        self._send("serve", pool.value, layout, max_memory, is_shared)

    @property
    def is_usable(self) -> bool:
        return self.is_ready and not (self.is_stalled or self.is_retired)

    @property
    def has_runs(self) -> bool:
        return any(each.numbers for each in self.assigned.values())

    @property
    def is_idle(self) -> bool:
        return not any(each.numbers or each.cancelled for each in self.assigned.values())

    def assignment(self, runner: RunnerId, listener: Listener) -> Assigned:
        if runner not in self.assigned:
            self.assigned[runner] = Assigned(self._memory.table(runner), listener)
        return self.assigned[runner]

    def submit(self, runner: RunnerId, work: list[Work]) -> None:
        self.used_at = self._loop.time()
        self.assigned[runner].numbers.update([each.number for each in work])
        for part in encode_in_parts(work):
            self._send("run", self._indexes[runner], part)

    def cancel(self, runner: RunnerId, number: int, cause: Failure | None, is_plain: bool) -> None:
        if is_plain:
            self._plain.add(runner)
        self._cancelling[runner, number] = cause
        if self._is_shared:
            self._send("cancel", self._indexes[runner], number, cause is not None)
        else:
            self.kill()

    def forget(self, runner: RunnerId, tokens: list[int]) -> None:
        self._send("forget", self._indexes[runner], tokens)

    def begin_stop(self) -> None:
        self._memory.stop_flag[0] = 1

    async def ask(self, order: str, answer: str) -> None:
        if answer not in self.awaited:
            self.awaited[answer] = self._loop.create_future()
            self._send(order)
        either: list[asyncio.Future[Any]] = [self.awaited[answer], self.forked.ended]
        await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)

    def stop(self, *, is_final: bool = False) -> None:
        """It is killed if it is blocked. Only the worker's own deadline ends a final stop."""
        if self.is_stopping:
            return
        self.is_retired = self.is_stopping = True
        self._send("stop", is_final)
        if self.is_stalled or not self.is_ready:
            self.kill()
        elif is_final:
            self._stop_deadline = self._loop.call_later(STOP_WAIT, self.kill)
        else:
            self._loop.call_later(IDLE_STOP_WAIT if self.is_idle else STOP_WAIT, self.kill)

    def kill(self) -> None:
        if self._was_killed:
            return
        self._was_killed = self.is_retired = True
        self._killed_for = dict(self._cancelling)
        if self._is_tracing and not self._is_too_large:
            self.forked.signal(ABOUT_TO_BE_KILLED)
            self._loop.call_later(SPANS_WAIT, self.forked.kill)
        else:
            self.forked.kill()

    def tick(self, now: float) -> None:
        if not self.is_ready or self._was_killed:
            return
        if self._is_shared:  # a run may block a process that it has to itself
            self._check_response(now)
        if self.is_stalled and self._cancelling:
            self.kill()
        elif self._is_absent(now):
            self._kill_as_absent()
        elif not self.is_retired and self._has_hung_run(now):
            self._retire()
        elif self.is_retired and not self.has_runs:
            self.stop()
        if self._max_memory is not None and _resident(self.forked.pid) > self._max_memory:
            self._is_too_large = True
            self.kill()

    def account_for_runs(self, status: int | None) -> bool:
        """Once it has ended. Returns whether any run can have been the cause."""
        assigned = list(self.assigned.values())
        suspects = [sorted(each.running()) for each in assigned]
        if not any(suspects):  # one may have done the harm as it ended
            suspects = [each.begun() for each in assigned]
        count = sum(map(len, suspects)) + sum(len(each.cancelled) for each in assigned)
        for (runner, each), numbers in zip(list(self.assigned.items()), suspects, strict=True):
            cause = self._cause(status, (runner, numbers[0])) if numbers and count == 1 else None
            others = sorted(each.numbers.difference(numbers))
            late: list[Result] = [(number, 1, 0, 0, None) for number in each.cancelled]
            each.numbers.clear()
            each.cancelled.clear()
            each.listener.on_ended(late)
            each.listener.on_returned(others)
            each.listener.on_killed(numbers, cause)
        return count > 0

    def _cause(self, status: int | None, run: RunId) -> Failure | None:
        """How the only run that it had has failed, if that run is to blame."""
        if self._is_too_large or (status == OUT_OF_MEMORY and self._max_memory is not None):
            return self._out_of_memory()
        if self._was_killed:
            return self._killed_for.get(run)
        if status in (None, -signal.SIGKILL) and self._is_shared:
            return None  # that may have come from outside, so the run gets a try on its own
        return Failure(f"its process {describe_ending(status)}", crashed=True)

    def _out_of_memory(self) -> Failure:
        megabytes = (self._max_memory or 0) / 1e6
        return Failure.of(MemoryError(f"the handler took more than max_memory, {megabytes:g} MB"))

    def _check_response(self, now: float) -> None:
        if self._pinged_at is None:
            if now - self._heard_at > PING_AFTER and not self.is_idle:
                self._pinged_at = now
                self._send("ping")
        elif now - self._pinged_at > STALLED_AFTER and not self.is_stalled:
            self.is_stalled = True
            routes = {runner.route for runner, each in self.assigned.items() if each.running()}
            log.warning(
                "handler process %d is blocked, while running %s: others take its new work",
                self.forked.pid,
                ", ".join(sorted(routes)) or "no handler",
            )
            self._hand_over()

    def _is_absent(self, now: float) -> bool:
        """Whether something other than a run blocks it, which no timeout would ever end."""
        since = max(self._heard_at, self._running_at)
        if now - since < STALLED_AFTER:
            return False
        if not self.has_runs or any(each.running() for each in self.assigned.values()):
            self._running_at = now
            return False
        return now - since > ABSENT_FOR

    def _kill_as_absent(self) -> None:
        log.error("handler process %d is blocked outside any run, and is killed", self.forked.pid)
        self.kill()
        cause = Failure("its process was blocked before it could report the run", crashed=True)
        for runner, each in self.assigned.items():
            self._killed_for |= {(runner, number): cause for number in each.begun()}

    def _has_hung_run(self, now: float) -> bool:
        return any(
            now - since > CANCEL_WAIT[runner in self._plain or self.is_stalled]
            for runner, each in self.assigned.items()
            for since in each.cancelled.values()
        )

    def _retire(self) -> None:
        self.is_retired = True
        log.warning(
            "handler process %d has a run that cannot be cancelled, and is replaced",
            self.forked.pid,
        )
        self._hand_over()

    def _hand_over(self) -> None:
        for each in self.assigned.values():
            each.recall()
        self._on_change()

    def _hear(self, news: str, *arguments: Any) -> None:
        was_usable = self.is_usable
        self._heard_at, self._pinged_at, self.is_stalled = self._loop.time(), None, False
        if news == "ended":
            self.used_at = self._heard_at
            self.assigned[self._ids[arguments[0]]].on_results(arguments[1])
        elif news == "cancelled":
            self._on_cancelled(*arguments)
        elif news == "ready":
            self.is_ready, self._is_tracing = True, arguments[0]
        elif news == "stopping" and self._stop_deadline is not None:
            self._stop_deadline.cancel()
        elif news == "metrics":
            (self.metrics,) = arguments
        else:
            self.forked.hear(news, *arguments)
        if answer := self.awaited.pop(news, None):
            answer.set_result(None)
        if self.is_usable != was_usable:
            self._on_change()

    def _on_cancelled(self, index: int, number: int, was_reached: bool) -> None:
        runner = self._ids[index]
        self._cancelling.pop((runner, number), None)
        # One that runs on out of the cancel's reach must not keep its slot for ever.
        if was_reached or number in self.assigned[runner].running():
            self.assigned[runner].on_cancelled(number)


def _resident(pid: int) -> int:
    import psutil  # only for a route with `max_memory`

    with suppress(psutil.Error):
        return int(psutil.Process(pid).memory_info().rss)
    return 0
