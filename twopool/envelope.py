"""A delivery taken apart into the message that was sent and twopool's headers, and put together."""

import json
import re
from contextlib import suppress
from datetime import datetime
from functools import lru_cache
from typing import Any, NamedTuple, Self

from msgspec import Struct, field

from twopool.headers import HEADERS, LEVEL_PREFIX, Headers, number, read_number, read_text
from twopool.wire import frames, tables
from twopool.wire.frames import Delivery
from twopool.wire.properties import PERSISTENT, Properties, any_expiration, assemble, cut
from twopool.wire.tables import Entry, Malformed

# The broker adds its own headers at each hop, and a consumer must still be able to read them.
ROOM = frames.room_for_properties() - 8192

# Messages that travel together have the same headers, which are then read and written only once.
RECENT = 32

_NOT_OWN = HEADERS | {b"x-death", b"x-delivery-count", b"x-acquired-count"}
_HISTORY_PREFIXES = (b"x-first-death-", b"x-last-death-", LEVEL_PREFIX)
_PERSISTENT = {"delivery_mode": PERSISTENT}
_ANY_NOTE = re.compile(rb"twopool-(?!sent|group)").search
_ANY_BUT_A_KEY = re.compile(rb"twopool-(?!sent|group|key)").search


def is_plain(delivery: Delivery, *, with_keys: bool = False) -> bool:
    """Whether a delivery can run unopened: a first one, with no deadline and nothing noted."""
    return are_plain([delivery], with_keys=with_keys)


def are_plain(deliveries: list[Delivery], *, with_keys: bool) -> bool:
    """One search covers them all. A route that folds expects keys, and reads them itself."""
    raws = [each.properties for each in deliveries if not each.redelivered]
    any_note = _ANY_BUT_A_KEY if with_keys else _ANY_NOTE
    return len(raws) == len(deliveries) and not (any_expiration(raws) or any_note(b" ".join(raws)))


def text_header(delivery: Delivery, name: bytes) -> str | None:
    """One of twopool's, for a third of the cost of opening the delivery."""
    if delivery.properties.find(name) < 0:
        return None
    try:
        return read_text(dict(tables.split(cut(delivery.properties)[1])).get(name, b""))
    except Malformed:
        return None


class Demotion(NamedTuple):
    """The broker moved the message out of the primary queue, because one of two TTLs ran out."""

    at_ms: int  # no later than this
    own_ttl_ms: int


class Envelope(Struct):
    properties: Properties
    body: bytes
    headers: Headers
    invalid_headers: list[str] = field(default_factory=list)  # the headers that could not be read
    returns: int = 0  # how often the broker took this delivery back
    ttl_ms: int | None = None  # the producer's expiration, if it was still running
    demotion: Demotion | None = None

    @classmethod
    def open(cls, delivery: Delivery, primary_queue: str | None = None) -> Self:
        """Given the route's `primary_queue`, also undo what being moved out of it changed."""
        try:
            fields, raw_table = cut(delivery.properties)
            own, others = _read_table(raw_table)
        except Malformed:
            fields, own, others = {}, (), ()
        headers, invalid, returns, demotion = _read_notes(others, delivery.address, primary_queue)
        returns = returns if delivery.redelivered else 0
        properties = Properties(fields, [*own])
        envelope = cls(properties, delivery.body, headers, [*invalid], returns, None, demotion)
        if headers.packed is not None:
            envelope._unpack(headers.packed)
        envelope._note_what_must_move()
        return envelope

    def seal(
        self, headers: Headers, marks: bytes = b"", home: tuple[str, str] | None = None
    ) -> tuple[bytes, bytes]:
        """The properties and body of a copy with these headers, and these marks for the ladder.

        Given its namespace and route as `home`, a retry's headers are abridged.
        """
        fields, own = self.properties.fields | _PERSISTENT, self.properties.headers
        noted = _write_table(headers, home) + marks
        sealed = assemble(fields, tables.join(own) + noted if own else noted)
        if len(sealed) <= ROOM:
            return sealed, self.body
        # With no room for more headers, the properties travel at the front of the body.
        packed = self.properties.encode()
        noted = _write_table(headers.replace(packed=len(packed)), home) + marks
        return assemble(fields, noted), packed + self.body

    def _unpack(self, size: int) -> None:
        self.headers = self.headers.replace(packed=None)
        if size <= len(self.body):
            with suppress(Malformed):
                self.properties = Properties.parse(self.body[:size])
                self.body = self.body[size:]
                self.properties.headers = [*_read_table(tables.join(self.properties.headers))[0]]

    def _note_what_must_move(self) -> None:
        """On a copy, `user_id` would be refused, `expiration` would fire and `CC` would fan out."""
        fields, entries = self.properties.fields, self.properties.headers
        if "user_id" in fields:
            self.headers = self.headers.replace(user_id=tables.text(fields.pop("user_id")))
        if "expiration" in fields:
            self.headers = self.headers.replace(expiration=tables.text(fields.pop("expiration")))
            self.ttl_ms = number(self.headers.expiration)
        for entry in entries and [entry for entry in entries if entry[0] == b"CC"]:
            entries.remove(entry)
            self.headers = self.headers.replace(cc=json.dumps(tables.read(entry[1]), default=repr))

    def __repr__(self) -> str:
        return f"<Envelope of {len(self.body)} bytes>"  # its contents may be secret

    def sent_fields(self) -> dict[str, Any]:
        """The properties as the producer set them, without the headers."""
        moved = {"user_id": self.headers.user_id, "expiration": self.headers.expiration}
        return self.properties.read_fields() | {k: v for k, v in moved.items() if v is not None}

    def sent_headers(self) -> dict[str, Any]:
        sent = self.properties.read_headers()
        if self.headers.key is not None:
            sent["twopool-key"] = self.headers.key
        if self.headers.group is not None:
            sent["twopool-group"] = self.headers.group
        if self.headers.cc is not None:
            with suppress(ValueError, RecursionError):
                sent["CC"] = json.loads(self.headers.cc)
        return sent


class _Notes(NamedTuple):
    """What twopool's headers and the broker's say of a delivery."""

    headers: Headers
    invalid: tuple[str, ...]
    returns: int  # if it is redelivered
    demotion: Demotion | None


@lru_cache(maxsize=RECENT)
def _read_table(raw: bytes) -> tuple[tuple[Entry, ...], tuple[Entry, ...]]:
    """The producer's headers; and twopool's and the record of past hops, which a copy must lose."""
    own: list[Entry] = []
    others: list[Entry] = []
    for entry in tables.split(raw):
        is_own = entry[0] not in _NOT_OWN and not entry[0].startswith(_HISTORY_PREFIXES)
        (own if is_own else others).append(entry)
    return tuple(own), tuple(others)


@lru_cache(maxsize=RECENT)
def _read_notes(entries: tuple[Entry, ...], address: bytes, primary_queue: str | None) -> _Notes:
    values, demotion = dict(entries), None
    headers, invalid = Headers.read(entries)
    headers = headers.unabridged(address)
    if headers.routing_key is None:
        headers, demotion = _with_origin(headers, address, _death(values, primary_queue))
    count = values.get(b"x-delivery-count")
    return _Notes(headers, tuple(invalid), (count and read_number(count)) or 1, demotion)


@lru_cache(maxsize=RECENT)
def _write_table(headers: Headers, home: tuple[str, str] | None) -> bytes:
    return tables.join((headers if home is None else headers.abridged(*home)).entries())


def _with_origin(
    headers: Headers, address: bytes, death: dict[str, Any]
) -> tuple[Headers, Demotion | None]:
    exchange, key = frames.read_address(address)
    match death:
        case {"exchange": str(exchange), "routing-keys": [str() | bytes() as first, *_]}:
            key = first if isinstance(first, str) else tables.text(first)
    headers = headers.replace(exchange=exchange, routing_key=key)
    match death:
        case {"reason": "expired", "time": datetime() as at, "original-expiration": str(ttl)}:
            at_ms = int(at.timestamp() + 1) * 1000  # the broker's time is cut to whole seconds
            return headers.replace(expiration=ttl), Demotion(at_ms, number(ttl) or 0)
    return headers, None


def _death(history: dict[bytes, bytes], queue: str | None) -> dict[str, Any]:
    """The broker's record of the message's last move out of this queue or its stand-in."""
    if queue is None or b"x-death" not in history:
        return {}
    deaths = tables.read(history[b"x-death"])
    for death in deaths if isinstance(deaths, list) else ():
        match death:
            case {"queue": str(left)} if left.startswith(queue):
                return dict(death)
    return {}
