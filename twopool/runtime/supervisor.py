"""Several worker processes that start, stop and report as one."""

import logging
import signal
import time
from collections import deque
from collections.abc import Sequence
from contextlib import ExitStack, closing

from twopool.errors import TwopoolError
from twopool.observe.address import Address
from twopool.observe.report import Report, total
from twopool.runtime.child import Child
from twopool.runtime.standalone import ECHO, STOP_SIGNALS, longest_stop

log = logging.getLogger("twopool.supervisor")

TICK = 0.05
_PASSED_ON = (signal.SIGUSR1, signal.SIGUSR2)


class Supervisor:
    def __init__(self, command: Sequence[str], count: int, grace: float) -> None:
        self._command = command
        self._count = count
        self._grace = grace
        self._children: list[Child] = []
        self._signals: deque[int] = deque()

    def run(self, http: Address | None) -> int:
        """Until it is signalled. Returns the exit status, or raises what no restart can mend."""
        for number in (*STOP_SIGNALS, *_PASSED_ON):
            signal.signal(number, lambda number, _: self._signals.append(number))
        with ExitStack() as stack:
            if http is not None:
                from twopool.observe.server import serving

                stack.enter_context(serving(http, self._read, with_registry=False))
            for _ in range(self._count):
                self._children.append(stack.enter_context(closing(Child(self._command))))
            fatal = self._supervise()
            in_order = self._stop()
        if fatal is not None:
            raise fatal
        return 0 if in_order else 1

    def _supervise(self) -> TwopoolError | None:
        while self._tick():
            # Once the broker has been reached, it is worth waiting for.
            has_worked = any(child.has_worked for child in self._children)
            for child in self._children:
                if child.error and (child.error.exit_status != 1 or not has_worked):
                    return child.error
                child.revive()
        return None

    def _stop(self) -> bool:
        running = [child for child in self._children if child.status is None]
        for child in running:
            child.signal(signal.SIGTERM)
        deadline = time.monotonic() + longest_stop(self._grace) + 1
        while any(child.status is None for child in running):
            if not self._tick() or time.monotonic() > deadline:
                log.warning("stopping at once. The broker takes back what was not acknowledged.")
                return False
        # One that was still importing had no handler for the signal, and nothing in hand.
        return all(child.status in (0, -signal.SIGTERM) for child in running)

    def _tick(self) -> bool:
        """False once for each signal to stop."""
        time.sleep(TICK)
        for child in self._children:
            child.poll()
        while self._signals:
            if (number := self._signals.popleft()) in STOP_SIGNALS:
                time.sleep(ECHO)
                self._signals.clear()
                return False
            for child in self._children:
                child.signal(number)
        return True

    def _read(self) -> Report:
        reports = [child.read() for child in self._children]
        return Report(
            total([{"processes": [0]}, *(each.series for each in reports)]),
            [why for each in reports for why in each.unready] if reports else ["starting"],
            [why for each in reports for why in each.stuck],
        )
