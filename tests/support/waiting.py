"""Waiting for a condition. The deadlines are generous: they only end a test that has failed."""

import asyncio
import inspect
import time

PATIENCE = 60
PAUSE = 0.02


def eventually(condition, timeout=PATIENCE):
    """Poll until `condition()` is truthy, and return that value."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, _gave_up(condition, timeout)
        time.sleep(PAUSE)
    return value


async def soon(condition, timeout=PATIENCE):
    """`eventually` for async tests: the event loop keeps running."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, _gave_up(condition, timeout)
        await asyncio.sleep(PAUSE)
    return value


def _gave_up(condition, timeout):
    source = inspect.getsource(condition).strip() if inspect.isfunction(condition) else condition
    return f"still false after {timeout} s: {source}"
