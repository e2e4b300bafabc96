"""A worker that has the process to itself: its own loop, and the signals."""

import asyncio
import gc
import logging
import os
import signal
import threading
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import NoReturn

import uvloop

from twopool.runtime import vitals
from twopool.runtime.uplink import Uplink
from twopool.runtime.worker import STEP, Worker

log = logging.getLogger("twopool.worker")

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)
ECHO = 0.05  # `timeout` and its like signal a process, and then its group


class LoopBlocked(BaseException):
    """Raised inside an async handler that has kept the event loop past its timeout."""


def longest_stop(grace: float) -> float:
    return grace + 4 * STEP


def run_until_signalled(
    build: Callable[[], Worker],
    serve: Callable[[Worker], Awaitable[None]],
    grace: float,
    uplink: Uplink | None,
) -> None:
    """SIGTERM or SIGINT stops it in order. A second one ends the process at once."""

    async def main() -> None:
        worker = build()
        _handle_stop_signals(grace, supervised=uplink is not None)
        if uplink is not None:
            uplink.keep_reporting(partial(vitals.read, worker))
        _interrupt_overdue_handlers(worker)
        gc.freeze()  # so that no collection walks the imported modules while a message waits
        await serve(worker)

    with suppress(asyncio.CancelledError):
        uvloop.run(main())


def _handle_stop_signals(grace: float, *, supervised: bool) -> None:
    """Not through the loop, which a handler may be blocking."""
    task = asyncio.current_task()
    assert task is not None

    stopped_at = 0.0

    def hurry(*_: object) -> None:
        # systemd signals every process, and the supervisor's signal then comes second.
        if not supervised and time.monotonic() - stopped_at > ECHO:
            _exit("a second signal")

    def stop(*_: object) -> None:
        nonlocal stopped_at
        stopped_at = time.monotonic()
        for number in STOP_SIGNALS:
            signal.signal(number, hurry)
        backstop = threading.Timer(longest_stop(grace), _exit, ["the deadline has passed"])
        backstop.daemon = True
        backstop.start()
        with suppress(RuntimeError):  # the loop has closed
            task.get_loop().call_soon_threadsafe(task.cancel)

    for number in STOP_SIGNALS:
        signal.signal(number, stop)
    os.register_at_fork(after_in_child=_restore_signals)


def _restore_signals() -> None:
    """A process that a handler forks is not the worker, and must die when it is told to."""
    signal.set_wakeup_fd(-1)
    for number in (*STOP_SIGNALS, signal.SIGALRM):
        signal.signal(number, signal.SIG_DFL)


def _interrupt_overdue_handlers(worker: Worker) -> None:
    """Only a signal can end an async handler that never awaits."""

    def interrupt(*_: object) -> None:
        if worker.watchdog.is_overdue():
            raise LoopBlocked("the handler blocked the event loop past its timeout")

    signal.signal(signal.SIGALRM, interrupt)
    worker.watchdog.on_overdue = partial(signal.pthread_kill, threading.get_ident(), signal.SIGALRM)


def _exit(why: str) -> NoReturn:
    log.warning("stopping at once: %s. The broker takes back what was not acknowledged.", why)
    os._exit(1)
