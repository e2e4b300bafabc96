"""A message's basic properties, each kept as the bytes that its producer sent."""

from dataclasses import dataclass, field
from functools import cache
from typing import Any, Self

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
def _present(flags: int) -> tuple[str, ...]:
    return tuple(name for name, flag in _FLAGS.items() if flags & flag)


def has_expiration(raw: bytes) -> bool:
    return raw[0] & 1 == 1


@dataclass(slots=True)
class Properties:
    fields: dict[str, bytes] = field(default_factory=dict)
    headers: list[Entry] = field(default_factory=list)

    @classmethod
    def parse(cls, raw: bytes) -> Self:
        """From the flags and property list of a content header."""
        fields = {}
        at = 2
        for name in _present(int.from_bytes(raw[:2])):
            if name in _WIDTHS:
                start, size = at, _WIDTHS[name]
            else:
                start = at + (4 if name == "headers" else 1)
                size = int.from_bytes(raw[at:start])
            at = start + size
            fields[name] = raw[start:at]
        if at > len(raw):
            raise Malformed("the properties are cut short")
        return cls(fields, tables.split(fields.pop("headers", b"")))

    def encode(self) -> bytes:
        flags = sum(map(_FLAGS.__getitem__, self.fields)) | (_FLAGS["headers"] * bool(self.headers))
        parts = [flags.to_bytes(2)]
        for name in _present(flags):
            if name == "headers":
                parts.append(tables.long_string(tables.join(self.headers)))
            elif name in _WIDTHS:
                parts.append(self.fields[name])
            else:
                parts.append(tables.short_string(self.fields[name]))
        return b"".join(parts)

    def read_fields(self) -> dict[str, Any]:
        return {name: _read(name, raw) for name, raw in self.fields.items()}

    def read_headers(self) -> dict[str, Any]:
        return {tables.text(name): tables.read(value) for name, value in self.headers}


def _read(name: str, raw: bytes) -> Any:
    if name == "timestamp":
        return tables.moment(raw)
    return raw[0] if name in _WIDTHS else tables.text(raw)
