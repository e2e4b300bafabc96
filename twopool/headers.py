"""twopool's own headers: what it records on a message as it travels. They are a stored format."""

import math
from collections.abc import Callable, Iterable, Mapping
from enum import IntEnum, StrEnum
from functools import lru_cache
from typing import Any, Self, get_args, get_type_hints

from msgspec import Struct, structs

from twopool.wire import tables
from twopool.wire.frames import read_address
from twopool.wire.tables import Entry

LONGEST_TEXT = 4096  # bytes; it keeps the headers well inside one frame
LARGEST_NUMBER = 253_402_300_799_000  # the end of the year 9999, in Unix milliseconds

_LEVEL = "twopool-wait-"
LEVEL_PREFIX = _LEVEL.encode()


class QueueRole(StrEnum):
    """A route's queues. The first two also name its pools."""

    PRIMARY = "primary"
    SECONDARY = "secondary"
    SUSPECT = "suspect"
    PARKED = "parked"


POOLS = (QueueRole.PRIMARY, QueueRole.SECONDARY)


class Reason(StrEnum):
    """Why a message was parked."""

    EXHAUSTED = "exhausted"
    REJECTED = "rejected"
    INVALID = "invalid"
    EXPIRED = "expired"
    CRASHED = "crashed"


class Mark(IntEnum):
    """The value of a level's header: which of that level's queues a message waits in."""

    REGULAR = 1
    BULK = 2  # with lower levels still to pass
    LAST = 3  # bulk on its last hop, which is spared the exchanges of the levels below
    OTHER_LAST = 4  # like `LAST`; a flood gets through two queues sooner than through one


def level_header(level: int) -> str:
    """Set on a message that must wait in this level of the ladder."""
    return f"{_LEVEL}{level:02}"


def level_marks(levels: Mapping[int, Mark]) -> bytes:
    """These levels' headers, with their values, as entries of a table."""
    return tables.join(tables.entries_of({level_header(n): m.value for n, m in levels.items()}))


class Headers(Struct, frozen=True, gc=False):
    """Each field is a header: `routing_key` is `twopool-routing-key`. Times are Unix ms."""

    # What any producer may set.
    sent: int | None = None
    due: int | None = None
    delay: int | None = None
    expires: int | None = None
    key: str | None = None
    pool: str | None = None
    group: str | None = None
    # What the message came with, and a copy cannot carry in its usual place.
    exchange: str | None = None
    routing_key: str | None = None
    user_id: str | None = None
    expiration: str | None = None
    cc: str | None = None  # as JSON
    packed: int | None = None  # the body begins with this many bytes of properties
    # Its history.
    attempts: int | None = None  # spent
    error: str | None = None
    first_failed: int | None = None
    last_failed: int | None = None
    crashes: int | None = None  # returns from the suspect queue
    reason: str | None = None
    parked: int | None = None
    replayed: int | None = None  # when the command began that last replayed it, or ran it early
    # How it must run next.
    batch: int | None = None  # the largest batch that it may join
    stamp: str | None = None
    position: str | None = None  # its place among the messages of its key, on an ordered route
    again: int | None = None  # it repairs a run that may have overwritten newer data
    folded: int | None = None  # it stands for duplicates too

    @classmethod
    def read(cls, entries: Iterable[Entry]) -> tuple[Self, list[str]]:
        """Those among the entries, and the fields that held invalid values and are left unset."""
        values = {}
        for header, raw in entries:
            if header in _READERS:
                field, parse = _READERS[header]
                values[field] = parse(raw)
        if None not in values.values():
            return cls(**values), []
        return cls(**values), [field for field, value in values.items() if value is None]

    def replace(self, **changes: int | str | None) -> Self:
        return structs.replace(self, **changes)

    def entries(self) -> list[Entry]:
        return field_entries(zip(FIELDS, structs.astuple(self), strict=True))

    def abridged(self, namespace: str, route: str) -> Self:
        """A retry's, less what `unabridged` can tell. Each header costs the broker at each hop."""
        first_failed = None if self.first_failed == self.last_failed else self.first_failed
        short = self.replace(exchange=None, routing_key=None, first_failed=first_failed)
        is_from_home = (self.exchange, self.routing_key) == (namespace, route)
        return short if is_from_home and short.is_abridged else self

    @property
    def is_abridged(self) -> bool:
        return self.routing_key is None and self.last_failed is not None and self.reason is None

    def unabridged(self, address: bytes) -> Self:
        """A retry's exchange always starts with its namespace, and its key with its route."""
        if not self.is_abridged:
            return self
        exchange, key = read_address(address)
        if not exchange:  # another tool has moved it, and the key is its queue's name
            exchange, _, key = key.partition(".")
        return self.replace(
            exchange=exchange.partition(".")[0],
            routing_key=key.partition(".")[0],
            first_failed=self.first_failed or self.last_failed,
        )

    def afresh(self) -> "Headers":
        """As for a replay: where the message came from stays, and its history goes."""
        return Headers(
            expires=self.expires,
            key=self.key,
            group=self.group,
            exchange=self.exchange,
            routing_key=self.routing_key,
            user_id=self.user_id,
            expiration=self.expiration,
            cc=self.cc,
        )


def header_name(field: str) -> str:
    return "twopool-" + field.replace("_", "-")


def field_entries(fields: Iterable[tuple[str, object]]) -> list[Entry]:
    """Those of these fields of `Headers` that are set, as entries of a table."""
    return [(_NAMES[name], _write(value)) for name, value in fields if value is not None]


def value_reader(field: str) -> Callable[[bytes], Any]:
    """From a header's raw value to the field's. What is empty or invalid gives None."""
    return _READERS[_NAMES[field]][1]


def number(value: object) -> int | None:
    """Some clients can only send numbers as floats or as text."""
    if isinstance(value, bool) or not isinstance(value, int | float | str):
        return None
    try:
        whole = math.ceil(float(value))
    except (ValueError, OverflowError):
        return None
    return max(whole, 0) if whole <= LARGEST_NUMBER else None


def read_number(raw: bytes) -> int | None:
    if raw[:1] == b"l" and (own := int.from_bytes(raw[1:])) <= LARGEST_NUMBER:
        return own  # as twopool writes them
    return number(tables.read(raw)) if raw else None


def read_text(raw: bytes) -> str | None:
    if not raw:
        return None
    if raw[:1] in b"Sx":
        return tables.text(raw[5:]) if len(raw) - 5 <= LONGEST_TEXT else None
    value = tables.read(raw)
    return str(value) if isinstance(value, int | float) else None


# Messages that travel together share their times, their origin and often their error.
_write = lru_cache(maxsize=256)(tables.write)

FIELDS = Headers.__struct_fields__
_NAMES = {field: header_name(field).encode() for field in FIELDS}
_READERS: dict[bytes, tuple[str, Callable[[bytes], Any]]] = {
    _NAMES[field]: (field, read_number if int in get_args(kind) else read_text)
    for field, kind in get_type_hints(Headers).items()
}
HEADERS = frozenset(_READERS)
