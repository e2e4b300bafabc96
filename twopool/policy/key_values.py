"""A key's value as bytes, such that values that differ never give the same ones."""

import math
from collections.abc import Callable, Collection, Iterator, Mapping, Set
from decimal import MAX_EMAX, MAX_PREC, MIN_EMIN, Context, Decimal
from enum import Enum
from typing import Any

from pydantic_core import to_json

from twopool.bodies.numbers import WrittenFloat
from twopool.bodies.values import SECRETS, attributes
from twopool.wire.tables import long_string

_UNROUNDED = Context(prec=MAX_PREC, Emax=MAX_EMAX, Emin=MIN_EMIN)


class NoKey(LookupError):
    """The value names nothing, so it must not make duplicates of unrelated messages."""


def key_bytes(value: Any, is_rounded: Callable[[float], bool] = lambda _: False) -> bytes:
    """Raises `NoKey` for an empty value, or one with a float that `is_rounded`."""
    if type(value) is int:
        return b"%d" % value
    if type(value) is str and value.strip():
        return b'"' + value.encode("utf-8", "surrogatepass")
    if isinstance(value, Iterator):
        value = list(value)
    # A list is a key of several parts, like a list of sources: it needs them all.
    if is_empty(value) or (isinstance(value, list | tuple) and any(map(is_empty, value))):
        raise NoKey
    return _encode(value, is_rounded)


def is_empty(value: Any) -> bool:
    """Whether it is null or blank, or holds nothing but such values. Zero is not empty."""
    if isinstance(value, (str, bytes)):
        return not value or value.isspace()
    if value is None or isinstance(value, (int, float)):
        return value is None or value != value
    value = _contents(value)
    if isinstance(value, Mapping):
        value = value.values()
    return isinstance(value, Collection) and all(map(is_empty, value))


def _encode(value: Any, is_rounded: Callable[[float], bool]) -> bytes:
    if isinstance(value, Enum):
        return _tagged(value, _encode(value.value, is_rounded))
    if isinstance(value, str):
        return b'"' + value.encode("utf-8", "surrogatepass")
    if isinstance(value, bytes | bytearray | memoryview):
        return b"\xff" + bytes(value)
    if isinstance(value, float):
        return _encode_float(value, is_rounded)
    if isinstance(value, Decimal):
        return _tagged(value, str(_UNROUNDED.normalize(value)).encode())
    if (contents := _contents(value)) is not value:
        return _tagged(value, _encode(contents, is_rounded))
    if isinstance(value, Collection | Iterator):
        items = value.items() if isinstance(value, Mapping) else value
        parts = [long_string(_encode(item, is_rounded)) for item in items]
        mark = b"{" if isinstance(value, Mapping) else b"(" if isinstance(value, Set) else b"["
        return mark + b"".join(parts if mark == b"[" else sorted(parts))
    text = to_json(value)
    return text if value is None or isinstance(value, int) else _tagged(value, text)


def _encode_float(value: float, is_rounded: Callable[[float], bool]) -> bytes:
    if isinstance(value, WrittenFloat):
        return (str(value) if value.is_rounded else repr(value)).encode()
    if not math.isfinite(value) or is_rounded(value):
        raise NoKey
    return repr(float(value)).encode()


def _contents(value: Any) -> Any:
    """All that an object holds. Its JSON could hide some: secrets, and excluded fields."""
    if isinstance(value, SECRETS):
        return [value.get_secret_value()]
    return value if (held := attributes(value)) is None else held


def _tagged(value: object, encoded: bytes) -> bytes:
    return b"<%b>%b" % (type(value).__qualname__.encode(), encoded)
