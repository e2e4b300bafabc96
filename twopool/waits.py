"""Waiting for a limited time. The caller looks afterwards at what has happened."""

import asyncio
import math
from collections.abc import Callable
from contextlib import suppress

POLL = 0.02


async def until(condition: Callable[[], bool], seconds: float) -> None:
    loop = asyncio.get_running_loop()
    deadline = loop.time() + seconds
    while not condition() and loop.time() < deadline:
        await asyncio.sleep(POLL)


async def until_set(event: asyncio.Event, seconds: float) -> None:
    with suppress(TimeoutError):
        async with asyncio.timeout(None if seconds == math.inf else seconds):
            await event.wait()
