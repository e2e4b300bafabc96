"""A message's basic properties, each kept as the bytes that its producer sent."""

from functools import cache, lru_cache
from typing import Any, Self

from msgspec import Struct, field

from twopool.wire import tables
from twopool.wire.tables import Entry, Malformed

_NAMES = (
    "content_type",
    "content_encoding",
    "headers",
    "delivery_mode",
    "priority",
    "correlation_id",
    "reply_to",
    "expiration",
    "message_id",
    "timestamp",
    "type",
    "user_id",
    "app_id",
    "cluster_id",
)
_FLAGS = {name: 0x8000 >> position for position, name in enumerate(_NAMES)}
_WIDTHS = {"delivery_mode": 1, "priority": 1, "timestamp": 8}

PERSISTENT = b"\x02"


@cache
def _present(flags: bytes) -> list[tuple[str, int | None]]:
    """The name of each property that follows these flags, and its width if that is fixed."""
    bits = int.from_bytes(flags)
    return [(name, _WIDTHS.get(name)) for name, flag in _FLAGS.items() if bits & flag]


@lru_cache(maxsize=1024)
def _flags(*names: str) -> bytes:
    return sum(_FLAGS[name] for name in names).to_bytes(2)


def any_expiration(raws: list[bytes]) -> bool:
    return 1 in [raw[0] & 1 for raw in raws]


def has_type(raw: bytes) -> bool:
    return raw[1] & 0x20 != 0


class Properties(Struct):
    fields: dict[str, bytes] = field(default_factory=dict)
    headers: list[Entry] = field(default_factory=list)

    @classmethod
    def parse(cls, raw: bytes) -> Self:
        """From the flags and property list of a content header."""
        fields, table = cut(raw)
        return cls(fields, tables.split(table))

    def encode(self) -> bytes:
        return assemble(self.fields, tables.join(self.headers))

    def read_fields(self) -> dict[str, Any]:
        return {name: read_field(name, raw) for name, raw in self.fields.items()}

    def read_headers(self) -> dict[str, Any]:
        return {tables.text(name): tables.read(value) for name, value in self.headers}


def cut(raw: bytes) -> tuple[dict[str, bytes], bytes]:
    """The fields, and the table of headers unread."""
    fields, table, at = {}, b"", 2
    try:
        for name, width in _present(raw[:2]):
            if name == "headers":
                start = at + 4
                at = start + int.from_bytes(raw[at:start])
                table = raw[start:at]
            else:
                start = at if width else at + 1
                at = start + (width or raw[at])
                fields[name] = raw[start:at]
    except IndexError:
        at += 1
    if at > len(raw):
        raise Malformed("the properties are cut short")
    return fields, table


def assemble(fields: dict[str, bytes], table: bytes) -> bytes:
    parts = [_flags(*fields, "headers") if table else _flags(*fields)]
    for name, width in _present(parts[0]):
        if name == "headers":
            parts.append(tables.long_string(table))
        else:
            parts.append(fields[name] if width else tables.short_string(fields[name]))
    return b"".join(parts)


def read_field(name: str, raw: bytes) -> Any:
    if name == "timestamp":
        return tables.moment(raw)
    return raw[0] if name in _WIDTHS else tables.text(raw)


NO_PROPERTIES = Properties().encode()
ONLY_PERSISTENT = Properties({"delivery_mode": PERSISTENT}).encode()
