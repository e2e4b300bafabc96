"""SIGTERM or SIGINT stops a worker in order. A second one, or the deadline, ends it at once."""

import asyncio
import os
import signal
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from twopool.executors.processes.child import restore_signals
from twopool.executors.processes.fork_server import STOP_SIGNALS

PASSED_ON = (signal.SIGUSR1, signal.SIGUSR2)
ECHO = 0.05  # `timeout` and its like signal a process, and then its group


def cancel_on_signal(longest_stop: float, end_at_once: Callable[[str], None]) -> None:
    """Cancel the current task. It does not go through the loop, which a handler may be blocking."""
    task = asyncio.current_task()
    assert task is not None
    stopped_at = 0.0

    def hurry(*_: object) -> None:
        if time.monotonic() - stopped_at > ECHO:
            end_at_once("a second signal")

    def stop(*_: object) -> None:
        nonlocal stopped_at
        stopped_at = time.monotonic()
        for number in STOP_SIGNALS:
            signal.signal(number, hurry)
        backstop = threading.Timer(longest_stop, end_at_once, ["the deadline has passed"])
        backstop.daemon = True
        backstop.start()
        with suppress(RuntimeError):  # the loop has closed
            task.get_loop().call_soon_threadsafe(task.cancel)

    for number in STOP_SIGNALS:
        signal.signal(number, stop)
    os.register_at_fork(after_in_child=restore_signals)
