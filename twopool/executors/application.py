"""The user's code and its settings, as executors take them."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from typing import Any

from twopool.bodies.decode import Decoder, decode_bytes, decode_json
from twopool.config import Config, Settings
from twopool.executors.base import HandlerInfo
from twopool.executors.hooks import ParkHook
from twopool.handler import Handler


@dataclass(frozen=True)
class Application:
    """An `App` once it is checked. `config` has only the routes that this worker runs."""

    config: Config
    settings: Settings
    handlers: Mapping[str, Handler]
    decoders: Mapping[str, Decoder]
    hooks: Sequence[ParkHook]
    lifespan: Callable[[], AbstractAsyncContextManager[Any]]

    def describe(self) -> dict[str, HandlerInfo]:
        return {route: self._describe(route) for route in self.config.routes}

    def _describe(self, route: str) -> HandlerInfo:
        handler, decode = self.handlers[route], self.decoders[route]
        body: Any = (
            "json" if decode is decode_json else "bytes" if decode is decode_bytes else "typed"
        )
        has_key = handler.key is not None
        return HandlerInfo(handler.name, handler.batch, body, has_key, handler.is_async)
