"""A user's function, and what its signature says of the messages that it takes."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, get_args, get_origin

from pydantic import PydanticUserError

from twopool.errors import ConfigError
from twopool.message import Decoder, Message, decode_json, decoder_for
from twopool.policy.keys import KeyFunction

_UNTYPED = (inspect.Parameter.empty, Any, object)


@dataclass(frozen=True)
class Handler:
    function: Callable[[Any], object]
    batch: bool = False
    key: KeyFunction | None = None

    @property
    def name(self) -> str:
        named = self.function if hasattr(self.function, "__qualname__") else type(self.function)
        return f"{named.__module__}.{named.__qualname__}"

    @property
    def is_async(self) -> bool:
        return any(map(inspect.iscoroutinefunction, (self.function, type(self.function).__call__)))

    def decoder(self) -> Decoder:
        """For the declared type of the body. It is `decode_json` where none is declared."""
        annotation = self._annotation()
        if self.batch and (get_origin(annotation) or annotation) in (list, Sequence):
            (annotation,) = get_args(annotation) or (Message,)
        elif self.batch and annotation not in _UNTYPED:
            raise self._wrong_parameter()
        if annotation in _UNTYPED or annotation in (Message, Message[Any]):
            return decode_json
        if get_origin(annotation) is not Message:
            raise self._wrong_parameter()
        try:
            return decoder_for(get_args(annotation)[0])
        except PydanticUserError:
            raise ConfigError(f"{self.name}: pydantic cannot validate {annotation}") from None

    def _annotation(self) -> Any:
        if inspect.isgeneratorfunction(self.function) or inspect.isasyncgenfunction(self.function):
            raise ConfigError(f"{self.name} has a `yield`, so calling it would run nothing")
        try:
            signature = inspect.signature(self.function, eval_str=True)
            (first,) = signature.bind(None).arguments
        except NameError as error:
            raise ConfigError(f"{self.name}: cannot resolve its annotations: {error}") from None
        except TypeError:
            raise self._wrong_parameter() from None
        return signature.parameters[first].annotation

    def _wrong_parameter(self) -> ConfigError:
        wanted = "list[Message]" if self.batch else "Message; a list needs @batch"
        return ConfigError(f"{self.name} must take one argument, a {wanted}")
