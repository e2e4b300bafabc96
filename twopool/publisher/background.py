"""The one event loop per process on which blocking callers publish."""

import asyncio
import atexit
import gc
import os
import threading
from collections.abc import Coroutine
from contextlib import suppress
from queue import SimpleQueue
from typing import TypeVar

import uvloop

from twopool.publisher.senders import close_all

T = TypeVar("T")

_lock = threading.Lock()
# A forked child keeps its parent's loop here, unused: to close it would disturb the parent.
_loops: dict[int, asyncio.AbstractEventLoop] = {}


def run(work: Coroutine[None, None, T]) -> T:
    loop = _loop()
    # `run_coroutine_threadsafe` adds a second future and a condition to every message.
    ended: SimpleQueue[asyncio.Task[T]] = SimpleQueue()
    loop.call_soon_threadsafe(lambda: loop.create_task(work).add_done_callback(ended.put))
    return ended.get().result()


def _loop() -> asyncio.AbstractEventLoop:
    pid = os.getpid()
    with _lock:
        if pid not in _loops:
            loop = _loops[pid] = uvloop.new_event_loop()
            threading.Thread(target=loop.run_forever, name="twopool publisher", daemon=True).start()
    return _loops[pid]


@atexit.register
def _close() -> None:
    if loop := _loops.get(os.getpid()):
        with suppress(TimeoutError):
            asyncio.run_coroutine_threadsafe(close_all(), loop).result(timeout=2)


def _after_fork() -> None:
    global _lock
    _lock = threading.Lock()
    if _loops:
        gc.freeze()  # collected, the parent's tasks would shut down the socket that it still uses


os.register_at_fork(after_in_child=_after_fork)
