"""A parked or waiting message, as an operator sees it."""

import base64
import math
from collections.abc import Mapping
from contextlib import suppress
from datetime import UTC, datetime
from functools import lru_cache
from hashlib import blake2b
from typing import Any, NamedTuple

from twopool.envelope import Envelope
from twopool.headers import Headers, header_name
from twopool.wire import tables
from twopool.wire.frames import Delivery
from twopool.wire.properties import Properties
from twopool.wire.tables import Malformed

LONGEST_TEXT_BODY = 1 << 20  # escapes could make a longer one six times its size


class Facts(NamedTuple):
    """What lists and most filters need, which is quick to read. Times are Unix ms."""

    route: str
    reason: str | None
    error: str | None
    group: str | None
    id: str | None
    since: int | None  # when it was parked, or began to wait
    due: int | None
    replayed: int | None


class StoredMessage:
    """Only its facts are read until more is asked for."""

    __slots__ = ("_opened", "delivery", "facts")

    def __init__(self, delivery: Delivery, facts: Facts) -> None:
        self.delivery = delivery
        self.facts = facts
        self._opened: tuple[Envelope, Headers] | None = None

    def _open(self) -> tuple[Envelope, Headers]:
        envelope = Envelope.open(self.delivery)
        return envelope, envelope.headers

    @property
    def opened(self) -> tuple[Envelope, Headers]:
        """The message as it was sent, and the headers for any copy of it."""
        if self._opened is None:
            self._opened = self._open()
        return self._opened

    @property
    def body(self) -> bytes:
        return self.opened[0].body

    @property
    def ref(self) -> str:
        """It names this message from one look to the next, even if it has no id or shares one."""
        return ref_of(self.facts.route, self.opened[0], self.facts.since, self.facts.due)

    def about(self) -> dict[str, Any]:
        """All but the body, as JSON."""
        (envelope, headers), facts = self.opened, self.facts
        return {
            "id": readable(facts.id),
            "ref": self.ref,
            "route": readable(facts.route),
            "reason": readable(facts.reason),
            "error": readable(facts.error),
            "group": readable(facts.group),
            "attempts": headers.attempts,
            "first_failed": moment(headers.first_failed),
            "last_failed": moment(headers.last_failed),
            "parked": moment(headers.parked),
            "due": moment(facts.due),
            "expires": moment(headers.expires),
            "exchange": readable(headers.exchange),
            "routing_key": readable(headers.routing_key),
            "properties": readable(envelope.sent_fields()),
            "headers": readable(envelope.sent_headers()),
            "size": len(envelope.body),
        }

    def body_as_json(self) -> dict[str, str]:
        body = self.body
        if len(body) <= LONGEST_TEXT_BODY:
            with suppress(UnicodeDecodeError):
                return {"body": body.decode()}
        return {"body_base64": base64.b64encode(body).decode()}


def ref_of(route: str, envelope: Envelope, since: int | None, due: int | None) -> str:
    """A digest of what no look and no hop changes. Exports store it."""
    properties = envelope.properties
    digest = blake2b(tables.raw_text(f"{route} {since} {due} "), digest_size=12)
    digest.update(tables.short_string(properties.fields.get("message_id", b"")))
    digest.update(tables.long_string(tables.join(sorted(properties.headers))))
    digest.update(envelope.body)
    return digest.hexdigest()


def glance(delivery: Delivery) -> tuple[str | None, dict[bytes, bytes]]:
    """Its id, and its raw headers by name."""
    try:
        properties = Properties.parse(delivery.properties)
    except Malformed:
        return None, {}
    raw = properties.fields.get("message_id")
    return None if raw is None else tables.text(raw), dict(properties.headers)


def header_reader(field: str) -> tuple[bytes, Any]:
    """The name of one of twopool's headers, and a function from its raw value to Python."""
    name, index = header_name(field).encode(), Headers._fields.index(field)

    @lru_cache(maxsize=1024)  # neighbours share their errors, and often their times
    def read(raw: bytes | None) -> Any:
        return None if raw is None else Headers.read([(name, raw)])[0][index]

    return name, read


@lru_cache(maxsize=1024)
def moment(unix_ms: int | None) -> str | None:
    if unix_ms is None:
        return None
    return datetime.fromtimestamp(unix_ms / 1000, UTC).isoformat(timespec="milliseconds")


def readable(value: object) -> Any:
    """What strict JSON can hold, for any AMQP value. Bytes that are not UTF-8 become escapes."""
    if value is None or (isinstance(value, str) and value.isascii()) or isinstance(value, int):
        return value
    match value:
        case dict() | Mapping():
            return {readable(name): readable(item) for name, item in value.items()}
        case str():
            return readable(tables.raw_text(value))
        case bytes():
            return value.decode(errors="backslashreplace")
        case float() if math.isfinite(value):
            return value
        case list():
            return list(map(readable, value))
    return str(value)
