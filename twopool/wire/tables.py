"""AMQP field tables, cut into entries whose values stay raw until someone reads them."""

import struct
from collections.abc import Mapping
from datetime import UTC, datetime
from functools import lru_cache
from typing import Any

from pamqp import decode, encode

Entry = tuple[bytes, bytes]  # a name, and a value with its type octet

MAX_DEPTH = 32

_LONG = struct.Struct(">I")
_FIXED = {b"V\0": 0, b"tbB": 1, b"su": 2, b"Iif": 4, b"D": 5, b"lLdT": 8}
_WIDTHS = {kind: width for kinds, width in {**_FIXED, b"SxAF": None}.items() for kind in kinds}


class Malformed(ValueError):
    """Bytes that are not what AMQP 0-9-1 allows."""


def text(raw: bytes) -> str:
    """Other producers send any bytes as text; `raw_text` gives the same ones back."""
    return raw.decode("utf-8", "surrogateescape")


def raw_text(value: str) -> bytes:
    return value.encode("utf-8", "surrogateescape")


def short_string(raw: bytes) -> bytes:
    if len(raw) > 255:
        raise ValueError(f"{len(raw)} bytes is over AMQP's limit of 255 for a name or an id")
    return len(raw).to_bytes() + raw


def long_string(raw: bytes) -> bytes:
    return _LONG.pack(len(raw)) + raw


def split(data: bytes, *, named: bool = True) -> list[Entry]:
    """The entries of a table, or the nameless ones of an array, given without its length."""
    entries = []
    at, size = 0, len(data)
    try:
        while at < size:
            start = at + 1 + data[at] if named else at
            width = _WIDTHS[data[start]]
            if width is None:
                width = 4 + _LONG.unpack_from(data, start + 1)[0]
            end = start + 1 + width
            entries.append((data[at + 1 : start], data[start:end]))
            at = end
    except (LookupError, struct.error):
        raise Malformed("a field is cut short, or of an unknown type") from None
    if at > size:
        raise Malformed("a field runs past its table")
    return entries


_name = lru_cache(maxsize=1024)(short_string)


def join(entries: list[Entry]) -> bytes:
    return b"".join([_name(name) + value for name, value in entries])


def moment(raw: bytes) -> datetime | int:
    """A timestamp. Many producers put finer units than seconds there: those stay numbers."""
    count = int.from_bytes(raw)
    return datetime.fromtimestamp(count, UTC) if count < 2**37 else count


def read(value: bytes, depth: int = 0) -> Any:
    """A raw value as Python. What is malformed, nested too deep or not UTF-8 stays bytes."""
    kind = value[:1]
    try:
        if kind == b"S":
            return value[5:].decode()
        if kind == b"T":
            return moment(value[1:])
        if kind == b"x":
            return value[5:]
        if kind not in b"AF":
            return decode.TABLE_MAPPING[kind](value[1:])[1]
        if depth < MAX_DEPTH and kind == b"A":
            return [read(item, depth + 1) for _, item in split(value[5:], named=False)]
        if depth < MAX_DEPTH:
            return {text(name): read(item, depth + 1) for name, item in split(value[5:])}
    except UnicodeError:
        return value[5:]
    except ValueError:
        pass
    return value


def write(value: Any, depth: int = 0) -> bytes:
    """A Python value as a raw one. pamqp would narrow floats and cut long names."""
    if depth > MAX_DEPTH:
        raise ValueError(f"a header is nested more than {MAX_DEPTH} deep")
    match value:
        case str():
            return b"S" + long_string(raw_text(value))
        case int() if not isinstance(value, bool):
            return b"l" + value.to_bytes(8, signed=True)
        case float():
            return b"d" + struct.pack(">d", value)
        case bytes():
            return b"x" + long_string(value)
        case list() | tuple():
            return b"A" + long_string(b"".join(write(item, depth + 1) for item in value))
        case Mapping():
            return b"F" + long_string(join(entries_of(value, depth + 1)))
    return encode.encode_table_value(value)


def entries_of(table: Mapping[str, Any], depth: int = 0) -> list[Entry]:
    return [(raw_text(str(name)), write(value, depth)) for name, value in table.items()]
