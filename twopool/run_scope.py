"""What a framework does around each run of a handler or a hook, such as closing connections."""

import inspect
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, AbstractContextManager
from typing import Any, NamedTuple

from twopool import signature
from twopool.handler import finish

Function = Callable[[Any], object]


class RunScope(NamedTuple):
    """Each is entered where the run is: in its own thread, or in its own task."""

    thread: Callable[[], AbstractContextManager[object]]
    task: Callable[[], AbstractAsyncContextManager[object]]


current: RunScope | None = None


def scoped(function: Function) -> Function:
    """The function inside the current scope, or the very same function."""
    if (scope := current) is None:
        return function

    async def finish_in_task(returned: object) -> None:
        async with scope.task():
            await finish(returned)

    async def run_async(argument: Any) -> None:
        await finish_in_task(function(argument))

    def run(argument: Any) -> object:
        with scope.thread():
            returned = function(argument)
        # A plain decorator may hide an async function.
        return finish_in_task(returned) if inspect.iscoroutine(returned) else returned

    return run_async if signature.is_async(function) else run
