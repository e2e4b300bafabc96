"""Which messages are copies of each other."""

from collections.abc import Callable, Sequence
from hashlib import sha256
from operator import attrgetter
from typing import Any

from pydantic_core import from_json, to_json

from twopool.config import Kind
from twopool.message import Message
from twopool.wire.tables import long_string, raw_text

KeyFunction = Callable[[Message[Any]], object]
KeyReader = Callable[[Message[Any]], bytes | None]

DEFAULT_SOURCES = {
    Kind.PAYLOAD: ("body",),
    Kind.REFERENCE: ("routing_key", "body"),
    Kind.SIGNAL: ("routing_key",),
    Kind.COUNTER: ("body",),  # never folded: only for measuring how often work repeats
}


def key_reader(
    kind: Kind, sources: Sequence[str] = (), function: KeyFunction | None = None
) -> KeyReader:
    """A function beats the route's `sources`, then the producer's key, then the kind's default.

    The reader gives a digest, or None for a key that cannot be read: such a message never folds.
    """
    parts = [source_reader(source) for source in sources or DEFAULT_SOURCES[kind]]
    if function:
        parts = [_not_blank(function)]
    producer_decides = not function and not sources

    def read(message: Message[Any]) -> bytes | None:
        if producer_decides and message.key:
            return sha256(b"key" + raw_text(message.key)).digest()[:16]
        framed = b""
        try:
            for part in parts:
                value = part(message)
                if isinstance(value, str):
                    value = b'"' + raw_text(value)  # marked, so that "1" and 1 differ
                framed += long_string(value if isinstance(value, bytes) else to_json(value))
        except Exception:
            return None
        return sha256(framed).digest()[:16]

    return read


def source_reader(source: str) -> KeyFunction:
    match source.partition(":"):
        case ("header", _, name):
            return _not_blank(lambda message: message.headers[name])
        case ("json", _, path):
            return _not_blank(lambda message: from_json(message.body), path.split("."))
        case ("message_id", _, _):
            return _not_blank(attrgetter(source))
        case _:
            return attrgetter(source)


def _not_blank(part: Callable[[Message[Any]], Any], path: Sequence[str] = ()) -> KeyFunction:
    """An id that was left empty names nothing, and must not make copies of unrelated messages."""

    def read(message: Message[Any]) -> object:
        value = part(message)
        for step in path:
            value = value[int(step) if isinstance(value, list) else step]
        if not value and value in (None, "", b""):
            raise LookupError
        return value

    return read
