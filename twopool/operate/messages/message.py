"""A parked or waiting message, as an operator sees it."""

import base64
import math
from datetime import UTC, datetime
from functools import lru_cache
from hashlib import blake2b
from typing import Any

from msgspec import Struct, msgpack

from twopool.envelope import Envelope
from twopool.headers import Headers, value_reader
from twopool.operate.messages.opening import Opening, learn_opening
from twopool.wire import tables
from twopool.wire.frames import Delivery
from twopool.wire.layout import Layout

LONGEST_TEXT_BODY = 1 << 20  # escapes could make a longer one six times its size


class Facts(Struct, frozen=True, gc=False):
    """What lists and most filters need, which is quick to read. Times are Unix ms."""

    route: str
    reason: str | None
    error: str | None
    group: str | None
    id: str | None
    since: int | None  # when it was parked, or began to wait
    due: int | None
    expires: int | None
    replayed: int | None


class StoredMessage:
    """Only its facts are read until more is asked for."""

    __slots__ = ("_layout", "_opened", "delivery", "facts")

    delivery: Delivery
    facts: Facts
    _layout: Layout
    _opened: tuple[Envelope, Headers] | None

    def _open(self) -> tuple[Envelope, Headers]:
        envelope = Envelope.open(self.delivery)
        return envelope, envelope.headers

    @property
    def opened(self) -> tuple[Envelope, Headers]:
        """The message as it was sent, and the headers for any copy of it."""
        if self._opened is None:
            derived, kind = self._layout.derived, type(self)
            opening: Opening | None = derived.get(kind)
            if opening and (envelope := opening.open(self.delivery)):
                self._opened = envelope, envelope.headers
            else:
                self._opened = self._open()
                if kind not in derived:
                    derived[kind] = learn_opening(self._layout, self.delivery, *self._opened)
        return self._opened

    @property
    def plain_layout(self) -> Layout | None:
        """Its layout, once that is known to open with no change."""
        return self._layout if self._layout.derived.get(type(self)) else None

    @property
    def names_its_origin(self) -> bool:
        return b"twopool-routing-key" in self._layout.places

    @property
    def body(self) -> bytes:
        return self.delivery.body if self.plain_layout else self.opened[0].body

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
            "route": _label(facts.route),
            "reason": _label(facts.reason),
            "error": _label(facts.error),
            "group": _label(facts.group),
            "attempts": headers.attempts,
            "first_failed": moment(headers.first_failed),
            "last_failed": moment(headers.last_failed),
            "parked": moment(headers.parked),
            "due": moment(facts.due),
            "expires": moment(headers.expires),
            "exchange": _label(headers.exchange),
            "routing_key": _label(headers.routing_key),
            "properties": readable(envelope.sent_fields()),
            "headers": readable(envelope.sent_headers()),
            "size": len(envelope.body),
        }

    def body_as_json(self) -> dict[str, str]:
        body = self.body
        if len(body) <= LONGEST_TEXT_BODY:
            try:
                return {"body": body.decode()}
            except UnicodeDecodeError:
                pass
        return {"body_base64": base64.b64encode(body).decode()}


def ref_of(route: str, envelope: Envelope, since: int | None, due: int | None) -> str:
    """A digest of what no look and no hop changes. Exports store it."""
    sent = envelope.properties
    return digest(
        route, since, due, sent.fields.get("message_id"), sorted(sent.headers), envelope.body
    )


def digest(
    route: str,
    since: int | None,
    due: int | None,
    raw_id: bytes | None,
    own_headers: list[tables.Entry],
    body: bytes,
) -> str:
    about = msgpack.encode((tables.raw_text(route), since, due, raw_id, own_headers))
    return blake2b(about + body, digest_size=12).hexdigest()


# Neighbours share their texts.
read_text = lru_cache(maxsize=4096)(value_reader("error"))


def moment(unix_ms: int | None) -> str | None:
    return None if unix_ms is None else moment_form(unix_ms // 1000) % (unix_ms % 1000)


@lru_cache(maxsize=1024)
def moment_form(unix_seconds: int) -> str:
    """It has a gap for the milliseconds."""
    return datetime.fromtimestamp(unix_seconds, UTC).isoformat()[:-6] + ".%03d+00:00"


def readable(value: object) -> Any:
    """What strict JSON can hold, for any AMQP value. Bytes that are not UTF-8 become escapes."""
    if value is None or (isinstance(value, str) and value.isascii()) or isinstance(value, int):
        return value
    match value:
        case dict():
            return {_label(name): readable(item) for name, item in value.items()}
        case str():
            return readable(tables.raw_text(value))
        case bytes():
            return value.decode(errors="backslashreplace")
        case float() if math.isfinite(value):
            return value
        case list():
            return list(map(readable, value))
    return str(value)


_label = lru_cache(maxsize=4096)(readable)  # for the texts that many messages share
