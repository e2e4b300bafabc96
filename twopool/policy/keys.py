"""Which messages are duplicates of each other. A doubt gives no key, and so ends in a run."""

import re
from collections.abc import Callable, Sequence
from functools import cache, lru_cache, partial
from hashlib import sha256
from operator import attrgetter
from types import CoroutineType
from typing import Any

from twopool.bodies.content import PLAIN, as_utf8, declared
from twopool.bodies.numbers import may_lose_digits, parse_exactly, rounded_floats
from twopool.config import Config, Kind
from twopool.errors import InvalidBody
from twopool.message import Message, as_json, decodes, has_unreadable_key, is_typed, raw_properties
from twopool.policy.key_values import NoKey, is_empty, key_bytes
from twopool.wire.frames import Delivery
from twopool.wire.properties import has_type
from twopool.wire.tables import long_string, raw_text

KeyFunction = Callable[[Message[Any]], object]
KeyReader = Callable[[Message[Any]], bytes | None]
Address = tuple[str, str]  # an exchange and a routing key

_Part = Callable[[Message[Any]], bytes]

_ADDRESS = ("exchange", "routing_key")  # an empty one is an address like any other
_GROUP_OR_KEY = re.compile(rb"twopool-(?:group|key)").search

DEFAULT_SOURCES = {
    Kind.PAYLOAD: ("body",),
    Kind.REFERENCE: ("routing_key", "body"),
    Kind.SIGNAL: ("routing_key",),
    Kind.COUNTER: ("body",),  # never folded: only for measuring how often work repeats
}


def key_reader(
    kind: Kind,
    sources: Sequence[str] = (),
    function: KeyFunction | None = None,
    *,
    home: Address = ("", ""),
) -> KeyReader:
    """A function beats the route's `sources`, then the producer's key, then the kind's default.

    The reader gives a digest, or None for a message that must not fold. If the user's code has
    failed the message meanwhile, `message.failure` is set. `home` is the route's own address.
    """
    chosen = sources or DEFAULT_SOURCES[kind]
    parts = [_function_part(function)] if function else list(map(_source_part, chosen))
    is_explicit = bool(function or sources)
    proves_json = not function and any(source.startswith("json:") for source in sources)

    def read(message: Message[Any]) -> bytes | None:
        try:
            framed = b"" if is_explicit else _origin(message, home)
            key = None if is_explicit else _producer_key(message)
            if key:
                framed += b"key" + raw_text(key)
            else:
                for part in parts:
                    framed += long_string(part(message))
        except Exception:
            return None
        except BaseException as error:  # a key function is the user's code
            message.fail(error)
            return None
        # The newest duplicate is the one that runs, so a broken one must not replace a good one.
        if function or not key_includes_body(kind, sources, key):
            if is_typed(message):
                if not decodes(message):
                    return None
            elif not proves_json and not _is_json(message):
                framed = b"\xffnot JSON" + framed
        return sha256(framed).digest()[:16]

    return read


def route_key_reader(config: Config, name: str, function: KeyFunction | None = None) -> KeyReader:
    route = config.routes[name]
    sources = route.dedup.key if route.dedup else ()
    return key_reader(route.kind, sources, function, home=(config.namespace, name))


def plain_key_reader(config: Config, name: str) -> Callable[[Delivery], bytes | None] | None:
    """A short cut for a route whose key is the body, after no more than the address.

    It reads a delivery that `is_plain`, and gives the key that `route_key_reader` would. It gives
    None if the properties have a bearing on the key, and the long way must be taken.
    """
    route = config.routes[name]
    sources = route.dedup.key if route.dedup else ()
    *before, last = sources or DEFAULT_SOURCES[route.kind]
    if last != "body" or not set(before) <= set(_ADDRESS):
        return None

    @lru_cache(maxsize=1024)
    def head(address: bytes) -> bytes:
        message: Message[Any] = Message(Delivery(0, False, address, bytes(2), b""))
        origin = b"" if sources else _origin(message, (config.namespace, name))
        return origin + b"".join([long_string(_source_part(each)(message)) for each in before])

    def read(delivery: Delivery) -> bytes | None:
        properties, body = delivery.properties, delivery.body
        if declared(properties) != PLAIN or body[:1] == b"\xff":
            return None
        if not sources and (has_type(properties) or _GROUP_OR_KEY(properties)):
            return None
        return sha256(head(delivery.address) + long_string(body)).digest()[:16]

    return read


def key_includes_body(kind: Kind, sources: Sequence[str], producers_key: str | None) -> bool:
    """If so, its duplicates are all as valid as it is, and it may fold with no validation."""
    if sources:
        return "body" in sources
    return "body" in DEFAULT_SOURCES[kind] and not producers_key


def source_reader(source: str) -> KeyFunction:
    """It runs none of the user's code. It raises if the value is missing, empty or unreadable."""
    read = _value_reader(source)

    def read_unless_empty(message: Message[Any]) -> object:
        if is_empty(value := read(message)):
            raise NoKey
        return value

    return read if source in (*_ADDRESS, "body") else read_unless_empty


def _value_reader(source: str) -> Callable[[Message[Any]], Any]:
    match source.partition(":"):
        case ("header", _, name):
            return lambda message: message.headers[name]
        case ("json", _, path):
            return partial(_json_value, path.split("."))
        case _:
            return attrgetter(source)


def _json_value(path: Sequence[str], message: Message[Any]) -> object:
    value = _follow(as_json(message), path)
    if isinstance(value, (str, int)):
        return value
    text = as_utf8(message.body, raw_properties(message))
    return _follow(parse_exactly(text), path) if may_lose_digits(text) else value


def _follow(value: Any, path: Sequence[str]) -> object:
    for step in path:
        value = value[int(step) if isinstance(value, list) else step]
    return value


def _source_part(source: str) -> _Part:
    if source == "body":
        return _body
    read = _value_reader(source)
    if source in _ADDRESS:
        return lambda message: b'"' + raw_text(read(message))
    return lambda message: key_bytes(read(message))


def _body(message: Message[Any]) -> bytes:
    """The same bytes are another text in another charset."""
    content = declared(raw_properties(message))
    if content == PLAIN and not message.body.startswith(b"\xff"):
        return message.body
    return b"\xff" + long_string(repr(tuple(content)).encode()) + message.body


def _function_part(function: KeyFunction) -> _Part:
    def read(message: Message[Any]) -> bytes:
        value = function(message)
        if type(value) in (str, int):
            return key_bytes(value)
        if isinstance(value, CoroutineType):
            value.close()
            raise NoKey
        rounded = cache(lambda: _rounded_floats(message))
        return key_bytes(value, lambda number: number in rounded())

    return read


def _rounded_floats(message: Message[Any]) -> set[float]:
    try:
        return rounded_floats(as_utf8(message.body, raw_properties(message)))
    except ValueError:  # the function's floats did not come from JSON
        return set()


def _origin(message: Message[Any], home: Address) -> bytes:
    """Where it was sent, what it is and whose: nothing, for a plain message to the route."""
    exchange, key = message.exchange, message.routing_key
    if (exchange, key.removesuffix(".secondary")) == home:
        exchange, key = home
    kind = message.properties.get("type") if has_type(raw_properties(message)) else None
    if (exchange, key) == home and not kind and not message.group:
        return b""
    names = (exchange, key, kind or "", message.group or "")
    return b"\xfe" + b"".join([long_string(raw_text(name)) for name in names])


def _producer_key(message: Message[Any]) -> str | None:
    key = message.key
    if (key and key.isspace()) or (key is None and has_unreadable_key(message)):
        raise NoKey
    return key


def _is_json(message: Message[Any]) -> bool:
    try:
        _ = message.data
    except InvalidBody:
        return False
    return True
