"""Noticing, from another thread, that the event loop is blocked, and by which handler."""

import asyncio
import logging
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress

from twopool.runtime.pool import Pool
from twopool.runtime.runner import Run

log = logging.getLogger("twopool.worker")

PERIOD = 0.25
PATIENCE = 1.0


class Watchdog:
    def __init__(self, pools: list[Pool]) -> None:
        self.on_overdue: Callable[[], None] | None = None  # called in the watchdog's thread
        self._pools = pools
        self._loop = asyncio.get_running_loop()
        self._loop_thread = threading.get_ident()
        self._asked: float | None = None
        self._stopped = threading.Event()

    def __enter__(self) -> None:
        threading.Thread(target=self._watch, name="twopool watchdog", daemon=True).start()

    def __exit__(self, *_: object) -> None:
        self._stopped.set()

    @property
    def blocked_for(self) -> float:
        asked = self._asked
        return 0 if asked is None else time.monotonic() - asked

    def is_overdue(self) -> bool:
        """Whether the run that holds the loop is past its timeout."""
        pool, run = self._culprit()
        if pool is None or run is None:
            return False
        return pool.site.shared.clock.monotonic() - run.began > pool.site.route.timeout

    def _watch(self) -> None:
        reported = None
        while not self._stopped.wait(PERIOD):
            if self._asked is None:
                self._asked = time.monotonic()
                with suppress(RuntimeError):  # the loop has closed
                    self._loop.call_soon_threadsafe(setattr, self, "_asked", None)
            elif self.blocked_for >= PATIENCE and reported != self._asked:
                reported = self._asked
                self._report()
            elif self.on_overdue is not None and self.is_overdue():
                self.on_overdue()

    def _culprit(self) -> tuple[Pool | None, Run | None]:
        task = asyncio.current_task(self._loop)
        for pool in self._pools:
            if task is not None and (slot := pool.slots.tasks.get(task)):
                return pool, slot.run
        return None, None

    def _report(self) -> None:
        pool, _ = self._culprit()
        who = f"handler {pool.site.handler.name} of route {pool.site.name}" if pool else "something"
        where = traceback.extract_stack(sys._current_frames()[self._loop_thread], limit=1)[0]
        log.warning(
            "%s has blocked the event loop for %.1f s, at %s:%s. "
            "Blocking work belongs in a plain `def` handler.",
            who,
            self.blocked_for,
            where.filename,
            where.lineno,
        )
