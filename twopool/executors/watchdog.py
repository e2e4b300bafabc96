"""Noticing, from another thread, that the event loop is blocked, and by which handler."""

import asyncio
import logging
import signal
import sys
import threading
import time
import traceback
from contextlib import suppress

from twopool.executors.host import Host

log = logging.getLogger("twopool.worker")

PERIOD = 0.25
PATIENCE = 1.0


class LoopBlocked(BaseException):
    """Raised inside an async handler that has kept the event loop past its timeout."""


class Watchdog:
    """It logs the handler. If it `interrupts`, it also ends that run at its timeout."""

    def __init__(self, host: Host, *, interrupts: bool = False) -> None:
        self._host = host
        self._interrupts = interrupts
        self._loop = asyncio.get_running_loop()
        self._loop_thread = threading.get_ident()
        self._asked: float | None = None
        self._stopped = threading.Event()

    def __enter__(self) -> "Watchdog":
        if self._interrupts:  # only a signal can end an async handler that never awaits
            signal.signal(signal.SIGALRM, self._interrupt)
        threading.Thread(target=self._watch, name="twopool watchdog", daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stopped.set()

    @property
    def blocked_for(self) -> float:
        asked = self._asked
        return 0 if asked is None else time.monotonic() - asked

    def _watch(self) -> None:
        reported = None
        while not self._stopped.wait(PERIOD):
            if self._asked is None:
                self._asked = time.monotonic()
                with suppress(RuntimeError):  # the loop has closed
                    self._loop.call_soon_threadsafe(setattr, self, "_asked", None)
            elif self.blocked_for >= PATIENCE and reported != self._asked:
                reported = self._asked
                with suppress(Exception):  # the user's log filters may raise
                    self._report()
            elif self._interrupts and self._is_overdue():
                signal.pthread_kill(self._loop_thread, signal.SIGALRM)

    def _is_overdue(self) -> bool:
        run = self._host.run_of(asyncio.current_task(self._loop))
        return run is not None and run[2] < 0

    def _interrupt(self, *_: object) -> None:
        if self._is_overdue():
            raise LoopBlocked("the handler blocked the event loop past its timeout")

    def _report(self) -> None:
        run = self._host.run_of(asyncio.current_task(self._loop))
        where = traceback.extract_stack(sys._current_frames()[self._loop_thread], limit=1)[0]
        log.warning(
            "%s has blocked the event loop for %.1f s, at %s:%s. "
            "Blocking work belongs in a plain `def` handler.",
            f"handler {run[0]} of route {run[1]}" if run else "something",
            self.blocked_for,
            where.filename,
            where.lineno,
        )
