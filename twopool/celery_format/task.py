"""One task: a user's function, and how a call's arguments are fitted to it."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, get_origin

from pydantic import BaseModel, ValidationError

from twopool import signature
from twopool.bodies.decode import name_faults
from twopool.celery_format.calls import TaskCall
from twopool.errors import ConfigError, InvalidBody
from twopool.message import Message

_MOST_SHAPES = 100

_INSTEAD = {
    "bind": "take a parameter `message: Message`",
    "max_retries": "set the route's retry.attempts",
    "autoretry_for": "every exception is retried; raise Park for one that should not be",
    "retry_backoff": "set the route's retry",
    "default_retry_delay": "set the route's retry.first",
    "rate_limit": "set the route's rate",
    "time_limit": "set the route's timeout",
    "soft_time_limit": "set the route's timeout",
    "acks_late": "a message is always acknowledged after its run",
    "ignore_result": "no result is ever stored",
    "pydantic": "a parameter whose hint is a model always gets one",
    "queue": "the first argument names the route",
}


def refuse_options(options: dict[str, Any]) -> None:
    """Those of Celery's own decorator, which a ported task may still have."""
    for option in options:
        advice = _INSTEAD.get(option, "it takes a route and name=")
        raise ConfigError(f"@app.task has no option {option}=: {advice}")


@dataclass(frozen=True)
class Task:
    """A function that Celery's producers call by name, as it was registered."""

    function: Callable[..., object]
    given_name: str | None

    @property
    def name(self) -> str:
        """Left unset, it is the one that Celery would give."""
        function: Any = self.function
        if self.given_name:
            return self.given_name
        if hasattr(function, "apply_async"):  # it is a task of Celery's too
            return str(function.name)
        if not hasattr(function, "__name__"):
            raise ConfigError(f"{signature.name_of(function)} needs name= to be a task")
        return f"{function.__module__}.{function.__name__}"


class Binder:
    """Fits calls to one task. As in Celery, hints other than pydantic models convert nothing."""

    def __init__(self, task: Task) -> None:
        self._function = function = task.function
        signature.refuse_class(function)
        signature.check_runs(function)
        # A decorator may supply arguments, so only the outermost signature can refuse a call.
        self._signature = signature.of(function, follow_wrapped=False)
        self._fitting: set[tuple[object, ...]] = set()
        self._models: list[tuple[str, int | None, type[BaseModel]]] = []
        self._message: tuple[str, int | None] | None = None
        for position, (parameter, hint) in enumerate(signature.hints(function)):
            if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
                continue
            place = parameter.name, None if parameter.kind is parameter.KEYWORD_ONLY else position
            if (get_origin(hint) or hint) is Message:
                self._message = place
            elif inspect.isclass(hint) and not get_origin(hint) and issubclass(hint, BaseModel):
                self._models.append((*place, hint))
            elif isinstance(hint, Exception) and parameter.annotation == "Message":
                raise ConfigError(f"task {task.name}: import Message outside `if TYPE_CHECKING`")

    def bind(self, call: TaskCall, message: Message[Any]) -> Callable[[], object]:
        """Raises `InvalidBody` if the arguments do not fit."""
        _, args, kwargs = call
        if self._message is not None:
            name, position = self._message
            if position is not None and position <= len(args):
                args.insert(position, message)
            elif kwargs.setdefault(name, message) is not message:
                raise InvalidBody(f"task {call.name} is sent {name!r}, its Message parameter")
        self._check_shape(call)
        for name, position, model in self._models:
            if position is not None and position < len(args):
                args[position] = _validate(call, name, model, args[position])
            elif name in kwargs:
                kwargs[name] = _validate(call, name, model, kwargs[name])
        return partial(self._function, *args, **kwargs)

    def _check_shape(self, call: TaskCall) -> None:
        if (shape := (len(call.args), *call.kwargs)) in self._fitting:
            return
        try:
            self._signature.bind(*call.args, **call.kwargs)
        except TypeError as error:
            raise InvalidBody(f"the arguments do not fit task {call.name}: {error}") from None
        if len(self._fitting) < _MOST_SHAPES:
            self._fitting.add(shape)


def _validate(call: TaskCall, name: str, model: type[BaseModel], value: object) -> object:
    try:
        return None if value is None else model.model_validate(value)
    except ValidationError as error:
        problem = f"is not a valid {model.__name__}: {name_faults(error)}"
    raise InvalidBody(f"the argument {name} of task {call.name} {problem}")
