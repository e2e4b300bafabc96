"""A delivery taken apart into the message that was sent and twopool's headers, and put together."""

import json
import re
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime
from functools import cache
from typing import Any, NamedTuple, Self

from twopool.headers import HEADERS, LEVEL_PREFIX, Headers, level_header, number
from twopool.wire import frames, tables
from twopool.wire.frames import Delivery
from twopool.wire.properties import PERSISTENT, Properties, any_expiration
from twopool.wire.tables import Entry, Malformed

# The broker adds its own headers at each hop, and a consumer must still be able to read them.
ROOM = frames.room_for_properties() - 8192

_HISTORY = {b"x-death", b"x-delivery-count", b"x-acquired-count"}
_HISTORY_PREFIXES = (b"x-first-death-", b"x-last-death-", LEVEL_PREFIX)
_ANY_NOTE = re.compile(rb"twopool-(?!sent|group)").search


def is_plain(delivery: Delivery) -> bool:
    """Whether a delivery can run unopened: a first one, with no deadline and nothing noted."""
    return are_plain([delivery])


def are_plain(deliveries: list[Delivery]) -> bool:
    """One search covers them all."""
    raws = [each.properties for each in deliveries if not each.redelivered]
    return len(raws) == len(deliveries) and not (any_expiration(raws) or _ANY_NOTE(b" ".join(raws)))


class Demotion(NamedTuple):
    """The broker moved the message out of the primary queue, because one of two TTLs ran out."""

    at_ms: int  # no later than this
    own_ttl_ms: int


@dataclass(slots=True)
class Envelope:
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
            properties = Properties.parse(delivery.properties)
        except Malformed:
            properties = Properties()
        noted, history = _take_headers(properties)
        envelope = cls(properties, delivery.body, *Headers.read(noted))
        if delivery.redelivered:
            envelope.returns = number(tables.read(history.get(b"x-delivery-count", b"V"))) or 1
        if envelope.headers.packed is not None:
            envelope._unpack(envelope.headers.packed)
        if envelope.headers.routing_key is None:
            envelope._note_origin(delivery, _death(history, primary_queue))
        envelope._note_what_must_move()
        return envelope

    def seal(self, headers: Headers, levels: tuple[int, ...] = ()) -> tuple[bytes, bytes]:
        """The properties and body of a copy that carries these headers through these levels."""
        marks = list(map(_mark, levels))
        fields = self.properties.fields | {"delivery_mode": PERSISTENT}
        sealed = Properties(fields, self.properties.headers + headers.entries() + marks).encode()
        if len(sealed) <= ROOM:
            return sealed, self.body
        # With no room for more headers, the properties travel at the front of the body.
        packed = self.properties.encode()
        noted = headers._replace(packed=len(packed)).entries()
        return Properties(fields, noted + marks).encode(), packed + self.body

    def _unpack(self, size: int) -> None:
        self.headers = self.headers._replace(packed=None)
        if size <= len(self.body):
            with suppress(Malformed):
                self.properties = Properties.parse(self.body[:size])
                self.body = self.body[size:]
                _take_headers(self.properties)

    def _note_origin(self, delivery: Delivery, death: dict[str, Any]) -> None:
        exchange, key = delivery.exchange, delivery.routing_key
        match death:
            case {"exchange": str(exchange), "routing-keys": [str() | bytes() as first, *_]}:
                key = first if isinstance(first, str) else tables.text(first)
        self.headers = self.headers._replace(exchange=exchange, routing_key=key)
        match death:
            case {"reason": "expired", "time": datetime() as at, "original-expiration": str(ttl)}:
                self.headers = self.headers._replace(expiration=ttl)
                # The broker's time is cut to whole seconds.
                self.demotion = Demotion(int(at.timestamp() + 1) * 1000, number(ttl) or 0)

    def _note_what_must_move(self) -> None:
        """On a copy, `user_id` would be refused, `expiration` would fire and `CC` would fan out."""
        fields, entries = self.properties.fields, self.properties.headers
        if "user_id" in fields:
            self.headers = self.headers._replace(user_id=tables.text(fields.pop("user_id")))
        if "expiration" in fields:
            self.headers = self.headers._replace(expiration=tables.text(fields.pop("expiration")))
            self.ttl_ms = number(self.headers.expiration)
        for entry in [entry for entry in entries if entry[0] == b"CC"]:
            entries.remove(entry)
            self.headers = self.headers._replace(cc=json.dumps(tables.read(entry[1]), default=repr))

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


@cache
def _mark(level: int) -> Entry:
    return level_header(level).encode(), tables.write(1)


def _take_headers(properties: Properties) -> tuple[list[Entry], dict[bytes, bytes]]:
    """Remove twopool's headers, and the record of past hops that would mislead on a copy."""
    noted, history, kept = [], {}, []
    for entry in properties.headers:
        name = entry[0]
        if name in HEADERS:
            noted.append(entry)
        elif name in _HISTORY or name.startswith(_HISTORY_PREFIXES):
            history[name] = entry[1]
        else:
            kept.append(entry)
    properties.headers = kept
    return noted, history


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
