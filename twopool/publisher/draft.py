"""From what a caller passes to the bytes of a message."""

import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from datetime import datetime, timedelta
from operator import itemgetter
from typing import Any, Literal, TypedDict
from uuid import UUID

from msgspec import Struct

from twopool.bodies.content import PLAIN, content_of
from twopool.bodies.encode import JSON, serialize
from twopool.bodies.values import SECRETS, is_model
from twopool.broker.port import Sealed
from twopool.clock import Clock
from twopool.config.section import suggest
from twopool.envelope import Envelope
from twopool.errors import ConfigError, seconds
from twopool.headers import LONGEST_TEXT, Headers, QueueRole
from twopool.policy import moves
from twopool.policy.volume import Volume
from twopool.topology.names import Names, Target
from twopool.wire import tables
from twopool.wire.properties import Properties

_TEXT_PROPERTIES = ("message_id", "correlation_id", "content_type", "content_encoding", "type")
_SCHEDULING = frozenset(("delay", "at", "expires", "pool"))
_SENT = b"\x0ctwopool-sentl"  # the header's name and type, which 8 bytes follow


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


class _Form(Struct, frozen=True):
    """A sealed message, with gaps in its properties for the time and the id."""

    content_type: bytes
    way: Target | None  # of a scheduled one
    exchange: str
    key: str
    start: bytes
    middle: bytes
    end: bytes


class Draft:
    """One call's options, checked once for all of its messages."""

    def __init__(
        self, names: Names, route: str, options: Options, clock: Clock, volume: Volume | None = None
    ) -> None:
        """A sender that makes many drafts gives them all one `volume`."""
        if not isinstance(route, str) or "." in route or not 0 < len(route) <= 60:
            raise ConfigError(f"{route!r} is not the name of a route")
        for name in options.keys() - Options.__optional_keys__:
            raise ConfigError(f"no option {name!r}; {suggest(name, Options.__optional_keys__)}")
        self._names = names
        self._route = route
        self._clock = clock
        self._volume = volume or Volume()
        self._noted: dict[str, Any] = {}  # fields of `Headers`, which is slow to change
        self._role = QueueRole.PRIMARY
        self._due: int | None = None
        self._fields: dict[str, bytes] = {}
        self._entries: list[tables.Entry] = []
        self._serialize: Callable[[object], tuple[bytes, bytes]] = serialize
        self._form: _Form | None = None
        self._has_made_one = False  # most drafts make no more, and so need no form
        if not _SCHEDULING.isdisjoint(options):
            self._read_schedule(options)
        if options:
            self._read_properties(options)

    def message(self, data: object) -> tuple[str, Sealed]:
        """Its id, and what to send. Most differ from the last only in time, id and body."""
        body, content_type = self._serialize(data)
        now, form = int(self._clock.wall() * 1000), self._form
        way = None if self._due is None else self._way(now)
        if form is None or form.content_type != content_type or form.way != way:
            return self._seal_new(body, content_type, now, way)
        made = os.urandom(16).hex()
        properties = b"".join((form.start, now.to_bytes(8), form.middle, made.encode(), form.end))
        return made, (form.exchange, form.key, properties, body)

    def messages(self, items: Iterable[object]) -> Iterator[Sealed]:
        return map(itemgetter(1), map(self.message, items))

    def _seal_new(
        self, body: bytes, content_type: bytes, now: int, way: Target | None
    ) -> tuple[str, Sealed]:
        made = os.urandom(16).hex().encode()
        fields = {"content_type": content_type, "message_id": made} | self._fields
        headers = Headers(sent=now, **self._noted)
        sealed = self._seal(Envelope(Properties(fields, self._entries), body, headers), way)
        exchange, key, properties, sealed_body = sealed
        is_packed = len(sealed_body) != len(body)
        if self._has_made_one and fields["message_id"] is made and not is_packed:
            before, _, end = properties.rpartition(made)
            at = before.rindex(_SENT) + len(_SENT)
            self._form = _Form(content_type, way, exchange, key, before[:at], before[at + 8 :], end)
        self._has_made_one = True
        return tables.text(fields["message_id"]), sealed

    def again(self, old: Envelope) -> Sealed:
        """A message that was sent before. It keeps its bytes and origin, and loses its history."""
        now, own, replaced = self._clock.unix_ms(), Headers(**self._noted), dict(self._entries)
        kept = [entry for entry in old.properties.headers if entry[0] not in replaced]
        properties = Properties(old.properties.fields | self._fields, kept + self._entries)
        expires, key = own.expires or old.headers.expires, own.key or old.headers.key
        headers = old.headers.afresh()._replace(sent=now, due=own.due, expires=expires, key=key)
        headers = headers._replace(group=own.group or headers.group)
        way = None if self._due is None else self._way(now, expires)
        return self._seal(Envelope(properties, old.body, headers), way)

    def _way(self, now_ms: int, expires: int | None = None) -> Target:
        """Through the ladder, for one more message. It changes as the due time comes nearer."""
        times = Headers(due=self._due, expires=expires or self._noted.get("expires"))
        delay_ms = moves.schedule(times, now_ms).delay_ms
        last = self._volume.add(self._route, delay_ms, now_ms)
        return self._names.target(self._route, self._role, delay_ms, last)

    def _seal(self, envelope: Envelope, way: Target | None) -> Sealed:
        exchange, key, marks = way or self._names.target(self._route, self._role)
        return exchange, key, *envelope.seal(envelope.headers, marks)

    def carry(self, trace: Mapping[str, str]) -> None:
        """Add a trace's headers, unless the caller has set one of them."""
        if trace and not any(tables.text(name) in trace for name, _ in self._entries):
            self._entries += tables.entries_of(trace)
            self._form = None

    @property
    def is_scheduled(self) -> bool:
        return self._due is not None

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
        self._due = due
        self._noted |= {"due": due, "expires": expires}
        if due is not None or pool == "secondary":
            self._role = QueueRole.SECONDARY
            self._noted |= {"exchange": self._names.exchange, "routing_key": self._route}

    def _read_properties(self, options: Mapping[str, Any]) -> None:
        for name in _TEXT_PROPERTIES:
            if options.get(name) is not None:
                self._fields[name] = _text(name, options[name], 255)
        field = self._fields.get
        if content_of(field("content_type", b""), field("content_encoding", b"")) != PLAIN:
            self._serialize = _serialize_bytes_only
        for name in ("key", "group"):
            if options.get(name) is not None:
                self._noted[name] = tables.text(_text(name, options[name], LONGEST_TEXT))
        try:
            if headers := options.get("headers"):
                self._entries = tables.entries_of(headers)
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


def _text(name: str, value: object, longest: int) -> bytes:
    if not isinstance(value, (str, bytes, int, float)) and _hides_its_value(value):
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
