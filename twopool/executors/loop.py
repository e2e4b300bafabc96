"""An event loop that the user's code cannot end."""

import asyncio
from collections.abc import Coroutine
from contextlib import suppress
from typing import Any, TypeVar

import uvloop

T = TypeVar("T")


def run(main: Coroutine[Any, Any, T]) -> T:
    """SystemExit in any task stops a loop. Run on, and it reaches whoever awaits that task."""
    loop = uvloop.new_event_loop()
    asyncio.set_event_loop(loop)
    task = loop.create_task(main)
    while not task.done():
        with suppress(SystemExit, KeyboardInterrupt, asyncio.CancelledError):
            loop.run_until_complete(task)
    return task.result()
