"""What a user's callable says of itself, seen through partials and decorators."""

import inspect
from collections.abc import Callable, Collection, Iterable, MutableSequence, Sequence
from functools import partial
from types import NoneType, SimpleNamespace, UnionType
from typing import Annotated, Any, Union, get_args, get_origin, get_type_hints

from twopool.errors import ConfigError
from twopool.message import Message

_UNTYPED = (inspect.Parameter.empty, Any, object)
_LISTS = (list, Sequence, MutableSequence, Collection, Iterable)


def name_of(function: object) -> str:
    while isinstance(function, partial):
        function = function.func
    named: Any = function if hasattr(function, "__qualname__") else type(function)
    return f"{named.__module__}.{named.__qualname__}"


def is_async(function: object) -> bool:
    return inspect.iscoroutinefunction(_layers(function, decorated=False)[-1])


def check_callable(function: Any, argument: str) -> None:
    """Refuse what cannot be called with one argument, or would do nothing if it were.

    A decorator may drive a generator or supply arguments, so only a run can judge what it wraps.
    """
    check_runs(function)
    try:
        of(function, follow_wrapped=False).bind(None)
    except TypeError as error:
        problem = f"must take one argument, {argument}: {error}"
        raise ConfigError(f"{name_of(function)} {problem}") from None


def check_runs(function: object) -> None:
    if not callable(function):
        raise ConfigError(f"a {type(function).__name__} is not a function")
    called = _layers(function, decorated=False)[-1]
    if inspect.isgeneratorfunction(called) or inspect.isasyncgenfunction(called):
        raise ConfigError(f"{name_of(function)} has a `yield`, so calling it would run nothing")


def of(function: Callable[..., object], *, follow_wrapped: bool = True) -> inspect.Signature:
    try:
        return inspect.signature(function, follow_wrapped=follow_wrapped)
    except ValueError:  # some built-ins have no signature
        return inspect.signature(lambda *args, **kwargs: None)
    except NameError as error:
        raise ConfigError(f"{name_of(function)}: cannot resolve its annotations: {error}") from None


def hints(function: Callable[..., object]) -> list[tuple[inspect.Parameter, Any]]:
    """Each parameter with its bare type, or with the error that looking that up raised.

    A hint may name a type that is imported only for type checkers.
    """
    names = getattr(_layers(function)[-1], "__globals__", {})
    return [(each, _resolve(each.annotation, names)) for each in of(function).parameters.values()]


def refuse_class(function: object) -> None:
    if isinstance(_layers(function)[-1], type):
        problem = "is a class, so calling it would only make an instance; give a function"
        raise ConfigError(f"{name_of(function)} {problem}")


def body_type(function: Callable[..., object], *, batch: bool) -> Any:
    """The `T` of a handler's `Message[T]`. It is `Any` where none is declared."""
    name, hinted = name_of(function), hints(function)
    if not any(hasattr(layer, "__wrapped__") for layer in _layers(function)):
        del hinted[1:]  # only a decorator can pass the message in another place
    annotations = [annotation for _, annotation in hinted]
    for annotation in annotations:
        if (found := _declared_body(annotation, batch)) is not None:
            return found
    for parameter, annotation in hinted:
        is_message = parameter is hinted[0][0] or "Message" in str(parameter.annotation)
        if isinstance(annotation, Exception) and is_message:
            advice = "define or import it at the top of the module, outside `if TYPE_CHECKING`"
            raise ConfigError(f"{name}: cannot resolve its annotations: {annotation}; {advice}")
    is_misplaced = any(_declared_body(each, not batch) is not None for each in annotations)
    if not is_misplaced and (not annotations or any(each in _UNTYPED for each in annotations)):
        return Any
    wanted = "list[Message]" if batch else "Message; a list needs @batch"
    if not batch and not is_misplaced:
        wanted = "Message; for a typed body, write Message[YourType]"
    raise ConfigError(f"{name} must take one argument, a {wanted}")


def _layers(function: Any, *, decorated: bool = True) -> list[Any]:
    """The callable, and each one that it passes the call on to."""
    layers = [function]
    while len(layers) < 100:  # a mock has every attribute
        if isinstance(function, partial):
            function = function.func
        elif decorated and hasattr(function, "__wrapped__"):
            function = function.__wrapped__
        elif inspect.isroutine(function) or inspect.iscoroutinefunction(function):
            break
        elif callable(function) and not isinstance(function, type):
            function = type(function).__call__
        else:
            break
        layers.append(function)
    return layers


def _resolve(annotation: Any, names: dict[str, Any]) -> Any:
    """The annotation with its quoted names looked up, or the error that this raised."""
    holder = SimpleNamespace(__annotations__={"it": annotation})
    try:
        return _bare(get_type_hints(holder, names, {}, include_extras=True)["it"])
    except Exception as error:
        return error


def _bare(annotation: Any) -> Any:
    """Without an alias, `Annotated` or `| None` around it."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    if type(annotation).__name__ == "TypeAliasType":
        return _bare(annotation.__value__)
    if type(origin).__name__ == "TypeAliasType":
        return _bare(origin.__value__[arguments])
    if origin is Annotated or (origin in (Union, UnionType) and arguments[1:] == (NoneType,)):
        return _bare(arguments[0])
    return annotation


def _declared_body(annotation: Any, batch: bool) -> Any:
    """None if the annotation is not that of a message, or for a batch of a list of them."""
    if batch:
        if (get_origin(annotation) or annotation) not in _LISTS:
            return None
        (item,) = get_args(annotation) or (Any,)
        annotation = Message if item in _UNTYPED else _bare(item)
    if annotation is Message:
        return Any
    return get_args(annotation)[0] if get_origin(annotation) is Message else None
