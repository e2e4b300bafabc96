"""A route's tasks as its one handler."""

from collections.abc import Callable, Iterable
from typing import Any

from twopool import signature
from twopool.celery_format.calls import read_call
from twopool.celery_format.task import Binder, Task
from twopool.config import Config
from twopool.errors import ConfigError, InvalidBody
from twopool.handler import Handler
from twopool.message import Message
from twopool.policy import dedup
from twopool.policy.keys import route_key_reader


def handler_of(tasks: Iterable[Task], config: Config, route: str) -> Handler:
    """Raises `ConfigError` for a task that could never run."""
    named: dict[str, Task] = {}
    for task in tasks:
        if (other := named.setdefault(task.name, task)).function != task.function:
            both = " and ".join(signature.name_of(each.function) for each in (other, task))
            raise ConfigError(f"route {route} has two tasks named {task.name}: {both}")
    binders = {name: Binder(task) for name, task in named.items()}
    read_key = route_key_reader(config, route)

    def prepare(message: Message[Any]) -> tuple[str, Callable[[], object]]:
        call = read_call(message)
        if call.name not in binders:
            raise InvalidBody(f"route {route} has no task {call.name}")
        return call.name, binders[call.name].bind(call, message)

    def run(message: Any) -> Any:
        """In a thread. An async task's coroutine is handed on to the event loop."""
        return prepare(message)[1]()

    async def run_async(message: Any) -> object:
        return await run(message)

    def key(message: Message[Any]) -> str | None:
        """Two tasks never fold together, and a call that cannot run stands for no other."""
        name, _ = prepare(message)
        digest = read_key(message)
        return None if digest is None else digest.hex() + name

    is_async = all(signature.is_async(task.function) for task in named.values())
    return Handler(
        run_async if is_async else run,
        key=key if dedup.folds(config.routes[route]) else None,
        label=f"a task of route {route}",
    )
