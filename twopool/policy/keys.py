"""Which messages are copies of each other."""

from collections.abc import Callable, Sequence
from functools import partial
from hashlib import sha256
from typing import Any

from pydantic_core import from_json, to_json

from twopool.config import Kind
from twopool.message import Message
from twopool.wire.tables import long_string, raw_text

KeyFunction = Callable[[Message[Any]], object]
KeyReader = Callable[[Message[Any]], bytes | None]

_DEFAULTS = {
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
    parts = [function] if function else [_part(source) for source in sources or _DEFAULTS[kind]]
    producer_decides = not function and not sources

    def read(message: Message[Any]) -> bytes | None:
        if producer_decides and message.key is not None:
            return sha256(b"key" + raw_text(message.key)).digest()[:16]
        digest = sha256()
        try:
            for part in parts:
                digest.update(long_string(_as_bytes(part(message))))
        except Exception:
            return None
        return digest.digest()[:16]

    return read


def _as_bytes(value: object) -> bytes:
    if isinstance(value, bytes):
        return value
    if isinstance(value, str):
        return b'"' + raw_text(value)  # marked, so that "1" and 1 differ
    if value is None:
        raise LookupError
    return to_json(value)


def _part(source: str) -> KeyFunction:
    match source.partition(":"):
        case ("header", _, name):
            return lambda message: message.headers[name]
        case ("json", _, path):
            return partial(_at_path, path.split("."))
        case _:
            return lambda message: getattr(message, source)


def _at_path(path: list[str], message: Message[Any]) -> object:
    value = from_json(message.body)
    for step in path:
        value = value[int(step) if isinstance(value, list) else step]
    return value
