"""A user's function: whether it can be a handler, and whether a call of it did its work."""

import asyncio
import concurrent.futures
import contextlib
import inspect
import itertools
from collections.abc import AsyncGenerator, Callable, Generator
from dataclasses import dataclass
from functools import partial
from types import FunctionType, MethodType
from typing import Any

from twopool import signature
from twopool.bodies.decode import Decoder, decode_json, decoder_for
from twopool.errors import ConfigError
from twopool.policy.keys import KeyFunction

# Results that only promise work. Other iterators and context managers, such as a cursor or a
# response, are what finished work often returns.
_UNFINISHED: tuple[tuple[Any, str], ...] = (
    ((Generator, AsyncGenerator), "a generator, which nothing runs; remove the `yield`"),
    (contextlib._GeneratorContextManagerBase, "a context manager, which nothing enters"),
    ((map, filter, itertools.starmap, itertools.chain), "an iterator, which nothing runs"),
    (
        (FunctionType, MethodType, partial),
        "a function, which nothing calls; does a decorator lack its parentheses?",
    ),
)


@dataclass(frozen=True)
class Handler:
    """A function that a route runs, as it was registered."""

    function: Callable[[Any], object]
    batch: bool = False
    key: KeyFunction | None = None
    label: str | None = None  # for a function that is not the user's own

    @property
    def name(self) -> str:
        return self.label or signature.name_of(self.function)

    @property
    def is_async(self) -> bool:
        return signature.is_async(self.function)

    def decoder(self) -> Decoder:
        """For the declared type of the body. It is `decode_json` where none is declared.

        Raises `ConfigError` if the function, or its key function, could not handle a message.
        """
        signature.refuse_class(self.function)
        signature.check_callable(self.function, "a list[Message]" if self.batch else "a Message")
        if self.key is not None:
            self._check_key(self.key)
        body_type = signature.body_type(self.function, batch=self.batch)
        try:
            return decode_json if body_type is Any else decoder_for(body_type)
        except ConfigError as error:
            raise ConfigError(f"{self.name}: pydantic cannot validate its body: {error}") from None

    def _check_key(self, key: KeyFunction) -> None:
        if not callable(key):
            advice = "a source such as json:id belongs in the route's dedup.key"
            raise ConfigError(f"{self.name}: key= takes a function; {advice}")
        if signature.is_async(key):
            raise ConfigError(f"{self.name}: its key function must be a plain `def`, not async")
        signature.check_callable(key, "a Message")


def check_hook(hook: Callable[[Any], object]) -> None:
    """Raises `ConfigError` for an `on_park` hook that could never do its work."""
    signature.refuse_class(hook)
    signature.check_callable(hook, "a Parked")


async def finish(returned: object) -> None:
    """Await what a handler or hook returned un-awaited. Raise if it returned work not done."""
    if inspect.isawaitable(returned) and not _is_pending(returned):
        returned = await returned  # only once: some clients and ORM rows give themselves back
    while _is_pending(returned):
        pending: Any = returned
        is_threaded = isinstance(pending, concurrent.futures.Future)
        returned = await (asyncio.wrap_future(pending) if is_threaded else pending)
    for kinds, problem in _UNFINISHED:
        if isinstance(returned, kinds):
            raise TypeError(f"the call returned {problem}")


def is_finished(returned: object) -> bool:
    """Whether `finish` would have nothing to do."""
    is_promise = any(isinstance(returned, kinds) for kinds, _ in _UNFINISHED)
    return not (is_promise or inspect.isawaitable(returned) or _is_pending(returned))


def _is_pending(value: object) -> bool:
    return inspect.iscoroutine(value) or isinstance(value, _FUTURES)


_FUTURES = (asyncio.Future, concurrent.futures.Future)
