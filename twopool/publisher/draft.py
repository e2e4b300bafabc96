"""From what a caller passes to the bytes of a message."""

import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from datetime import datetime, timedelta
from typing import Any, Literal, TypedDict
from uuid import UUID

from twopool.bodies.content import PLAIN, content_of
from twopool.bodies.encode import JSON, serialize
from twopool.bodies.values import SECRETS, is_model
from twopool.clock import Clock
from twopool.config.section import suggest
from twopool.envelope import Envelope
from twopool.errors import ConfigError, seconds
from twopool.headers import LONGEST_TEXT, Headers, QueueRole
from twopool.policy import moves
from twopool.topology.names import Names
from twopool.wire import tables
from twopool.wire.properties import Properties

_TEXT_PROPERTIES = ("message_id", "correlation_id", "content_type", "content_encoding", "type")

Sealed = tuple[str, str, bytes, bytes]  # exchange, routing key, properties, body


class Options(TypedDict, total=False):
    delay: float | timedelta | None
    """Run it this many seconds from now, in the secondary pool."""
    at: datetime | None
    """Run it at this moment, in the secondary pool."""
    expires: float | timedelta | datetime | None
    """Past this, it is parked and not run."""
    pool: Literal["primary", "secondary"] | None
    key: str | None
    """Copies with the same key fold, on a route that folds."""
    group: str | None
    """Whose message it is, on a route with `group = {}`."""
    headers: Mapping[str, Any] | None
    message_id: str | None
    correlation_id: str | None
    content_type: str | None
    content_encoding: str | None
    type: str | None


class Draft:
    """One call's options, checked once for all of its messages."""

    def __init__(self, names: Names, route: str, options: Options, clock: Clock) -> None:
        if not isinstance(route, str) or "." in route or not 0 < len(route) <= 60:
            raise ConfigError(f"{route!r} is not the name of a route")
        for name in options.keys() - Options.__optional_keys__:
            raise ConfigError(f"no option {name!r}; {suggest(name, Options.__optional_keys__)}")
        self._names = names
        self._route = route
        self._clock = clock
        self._headers = Headers()
        self._role = QueueRole.PRIMARY
        self._fields: dict[str, bytes] = {}
        self._entries: list[tables.Entry] = []
        self._serialize: Callable[[object], tuple[bytes, bytes]] = serialize
        if options:
            self._read_schedule(options)
            self._read_properties(options)

    def message(self, data: object) -> tuple[str, Sealed]:
        """Its id, and what to send."""
        return self._message(*self._serialize(data))

    def _message(self, body: bytes, content_type: bytes) -> tuple[str, Sealed]:
        now = self._clock.unix_ms()
        fields = {"content_type": content_type, "message_id": _new_id()} | self._fields
        headers = self._headers._replace(sent=now)
        envelope = Envelope(Properties(fields, self._entries), body, headers)
        return tables.text(fields["message_id"]), self._seal(envelope, now)

    def messages(self, items: Iterable[object]) -> Iterator[Sealed]:
        """Those made in one millisecond differ only in id and body, so most need no sealing."""
        made = None
        for data in items:
            body, content_type = self._serialize(data)
            if made != (now := (self._clock.unix_ms(), content_type)):
                first_id, sealed = self._message(body, content_type)
                exchange, key, properties, sealed_body = sealed
                made = now if len(sealed_body) == len(body) else None  # or else it is packed
                before, _, after = properties.rpartition(first_id.encode())
                yield sealed
            else:
                yield exchange, key, before + _new_id() + after, body

    def again(self, old: Envelope) -> Sealed:
        """A message that was sent before. It keeps its bytes and origin, and loses its history."""
        now, own, replaced = self._clock.unix_ms(), self._headers, dict(self._entries)
        kept = [entry for entry in old.properties.headers if entry[0] not in replaced]
        properties = Properties(old.properties.fields | self._fields, kept + self._entries)
        expires, key = own.expires or old.headers.expires, own.key or old.headers.key
        headers = old.headers.afresh()._replace(sent=now, due=own.due, expires=expires, key=key)
        headers = headers._replace(group=own.group or headers.group)
        return self._seal(Envelope(properties, old.body, headers), now)

    def _seal(self, envelope: Envelope, now_ms: int) -> Sealed:
        headers = envelope.headers
        delay_ms = 0 if headers.due is None else moves.schedule(headers, now_ms).delay_ms
        exchange, key, levels = self._names.target(self._route, self._role, delay_ms)
        return exchange, key, *envelope.seal(headers, levels)

    def carry(self, trace: Mapping[str, str]) -> None:
        """Add a trace's headers, unless the caller has set one of them."""
        if trace and not any(tables.text(name) in trace for name, _ in self._entries):
            self._entries += tables.entries_of(trace)

    @property
    def is_scheduled(self) -> bool:
        return self._headers.due is not None

    def _read_schedule(self, options: Options) -> None:
        delay, at, pool = options.get("delay"), options.get("at"), options.get("pool")
        if delay is not None and at is not None:
            raise ConfigError("give delay= or at=, not both")
        if at is not None and not isinstance(at, datetime):
            raise ConfigError(f"at={at!r}: give a datetime with a time zone")
        now = self._clock.wall()
        due = _moment("delay", delay, now) if at is None else _moment("at", at, now)
        if pool not in (None, "primary", "secondary"):
            raise ConfigError(f"pool={pool!r}: choose 'primary' or 'secondary'")
        if pool == "primary" and due is not None:
            raise ConfigError("a scheduled message runs in the secondary pool")
        expires = _moment("expires", options.get("expires"), now)
        if due is not None and expires is not None and expires <= due:
            raise ConfigError("it would expire before it is due: expires= counts from now")
        self._headers = self._headers._replace(due=due, expires=expires)
        if due is not None or pool == "secondary":
            self._role = QueueRole.SECONDARY
            self._headers = self._headers._replace(
                exchange=self._names.exchange, routing_key=self._route
            )

    def _read_properties(self, options: Mapping[str, Any]) -> None:
        for name in _TEXT_PROPERTIES:
            if options.get(name) is not None:
                self._fields[name] = _text(name, options[name], 255)
        declared = [self._fields.get(name, b"") for name in ("content_type", "content_encoding")]
        if content_of(*declared) != PLAIN:
            self._serialize = _serialize_bytes_only
        for name in ("key", "group"):
            if options.get(name) is not None:
                text: Any = tables.text(_text(name, options[name], LONGEST_TEXT))
                self._headers = self._headers._replace(**{name: text})
        try:
            self._entries = tables.entries_of(options.get("headers") or {})
            tables.join(self._entries)
        except (AttributeError, TypeError, ValueError, OverflowError) as error:
            raise ConfigError(f"headers= cannot be sent: {error}") from None


def _moment(name: str, when: float | timedelta | datetime | None, now: float) -> int | None:
    if when is None:
        return None
    if not isinstance(when, datetime):
        return math.ceil((now + seconds(name, when)) * 1000)
    if when.utcoffset() is None:
        raise ConfigError(f"{name}={when.isoformat()} has no time zone, so it is ambiguous")
    seconds(name, when.timestamp() - now)
    return max(math.ceil(when.timestamp() * 1000), 0)


def _serialize_bytes_only(data: object) -> tuple[bytes, bytes]:
    body, content_type = serialize(data)
    if content_type == JSON:
        raise ConfigError(
            "data is sent as plain UTF-8, but content_type= or content_encoding= says otherwise: "
            "encode it yourself, and publish the bytes"
        )
    return body, content_type


def _new_id() -> bytes:
    return os.urandom(16).hex().encode()


def _text(name: str, value: object, longest: int) -> bytes:
    if not isinstance(value, str | bytes | int | float) and _hides_its_value(value):
        raise ConfigError(f"{name}= takes text, a number or an id, not a {type(value).__name__}")
    raw = value if isinstance(value, bytes) else tables.raw_text(str(value))
    if len(raw) > longest:
        raise ConfigError(f"{name}= has {len(raw)} bytes, and the limit is {longest}")
    return raw


def _hides_its_value(value: object) -> bool:
    """The `str` of such a value can be that of another, and their messages would then fold."""
    if isinstance(value, tuple):
        return not value or any(type(part) not in (str, int, UUID) for part in value)
    has_no_text = type(value).__str__ is object.__str__
    return has_no_text or isinstance(value, SECRETS) or is_model(type(value))
