"""An event loop in a thread, which goes on sending while a command waits for its input."""

import asyncio
import threading
from collections.abc import Coroutine
from functools import cache
from typing import TypeVar

import uvloop

T = TypeVar("T")


def run(work: Coroutine[None, None, T]) -> T:
    return asyncio.run_coroutine_threadsafe(work, _loop()).result()


@cache
def _loop() -> asyncio.AbstractEventLoop:
    loop = uvloop.new_event_loop()
    threading.Thread(target=loop.run_forever, name="twopool publisher", daemon=True).start()
    return loop
