"""From what a caller passes to the bytes of a message."""

import os
from collections.abc import Iterable, Iterator, Mapping
from functools import lru_cache
from operator import itemgetter

from twopool.bodies.content import PLAIN, content_of
from twopool.bodies.encode import JSON, serialize
from twopool.broker.port import Sealed
from twopool.clock import Clock
from twopool.envelope import ROOM, Envelope
from twopool.errors import ConfigError
from twopool.headers import POOLS, Headers, field_entries
from twopool.policy import moves
from twopool.policy.volume import Volume
from twopool.publisher.options import Checked, Options
from twopool.topology.names import Names, Target
from twopool.wire import tables
from twopool.wire.properties import PERSISTENT, Properties, assemble, cut

_ID_BYTES = 16  # of randomness
_SENT = tables.join(Headers(sent=0).entries())[:-8]  # the header, less its value
_GAP = os.urandom(16)  # it keeps a place, and no caller's text has it


class Draft:
    """One call's options, checked and encoded once for all of its messages."""

    def __init__(
        self, names: Names, route: str, options: Options, clock: Clock, volume: Volume | None = None
    ) -> None:
        """A sender that makes many drafts gives them all one `volume`."""
        if not isinstance(route, str) or "." in route or not 0 < len(route) <= 60:
            raise ConfigError(f"{route!r} is not the name of a route")
        self._names = names
        self._route = route
        self._clock = clock
        self._volume = volume or Volume()
        checked = Checked(options, clock)
        self.is_scheduled = checked.noted.get("due") is not None
        self.pool = POOLS[checked.is_secondary]
        self._own, self._noted = checked.table, checked.noted
        if checked.is_secondary:
            self._noted = self._noted | {"exchange": names.exchange, "routing_key": route}
        self._straight = None if self.is_scheduled else names.target(route, self.pool)
        self._up_to_time = tables.join(field_entries(self._noted.items())) + _SENT
        self._id = checked.message_id
        self._id_size = (2 * _ID_BYTES if self._id is None else len(self._id)).to_bytes()
        self._fields = tuple(checked.fields.items())

    def message(self, data: object) -> tuple[str, Sealed]:
        """Its id, and what to send."""
        body, content_type = serialize(data)
        start, middle, end = _other_properties(content_type, self._fields)
        now = int(self._clock.wall() * 1000)
        exchange, key, marks = self._straight or self._way(now)
        if (raw_id := self._id) is None:
            raw_id = (message_id := os.urandom(_ID_BYTES).hex()).encode()
        else:
            message_id = tables.text(raw_id)
        table = b"".join((self._own, self._up_to_time, now.to_bytes(8), marks))
        size = len(table).to_bytes(4)
        properties = b"".join((start, size, table, middle, self._id_size, raw_id, end))
        if len(properties) > ROOM:
            sent = Properties(cut(properties)[0], tables.split(self._own))
            headers = Headers(sent=now, **self._noted)
            properties, body = Envelope(sent, body, headers).seal(headers, marks)
        return message_id, (exchange, key, properties, body)

    def messages(self, items: Iterable[object]) -> Iterator[Sealed]:
        return map(itemgetter(1), map(self.message, items))

    def again(self, old: Envelope) -> Sealed:
        """A message that was sent before. It keeps its bytes and origin, and loses its history."""
        now, own = self._clock.unix_ms(), Headers(**self._noted)
        entries = tables.split(self._own)
        replaced = dict(entries)
        kept = [entry for entry in old.properties.headers if entry[0] not in replaced]
        fields = old.properties.fields | dict(self._fields)
        if self._id is not None:
            fields["message_id"] = self._id
        expires, key = own.expires or old.headers.expires, own.key or old.headers.key
        headers = old.headers.afresh().replace(sent=now, due=own.due, expires=expires, key=key)
        headers = headers.replace(group=own.group or headers.group)
        way = self._straight or self._way(now, expires)
        envelope = Envelope(Properties(fields, kept + entries), old.body, headers)
        return way.exchange, way.key, *envelope.seal(headers, way.marks)

    def carry(self, trace: Mapping[str, str]) -> None:
        """Add a trace's headers, unless the caller has set one of them."""
        if not any(tables.text(name) in trace for name, _ in tables.split(self._own)):
            self._own += tables.join(tables.entries_of(trace))

    def target(self) -> Target:
        """Where a message would go now. None is counted as sent."""
        return self._names.target(self._route, self.pool, self._delay_ms(self._clock.unix_ms()))

    def _way(self, now_ms: int, expires: int | None = None) -> Target:
        """Through the ladder, for one more message. It changes as the due time comes nearer."""
        delay_ms = self._delay_ms(now_ms, expires)
        last = self._volume.add(self._route, delay_ms, now_ms)
        return self._names.target(self._route, self.pool, delay_ms, last)

    def _delay_ms(self, now_ms: int, expires: int | None = None) -> int:
        noted = self._noted
        return moves.time_to_wait(noted.get("due"), expires or noted.get("expires"), now_ms)


@lru_cache(maxsize=256)
def _other_properties(content_type: bytes, given: tuple[tuple[str, bytes], ...]) -> list[bytes]:
    """What lies before the headers, between them and the id, and after that."""
    fields = {"content_type": content_type, "delivery_mode": PERSISTENT, "message_id": _GAP}
    fields.update(given)
    content = content_of(fields["content_type"], fields.get("content_encoding", b""))
    if content_type == JSON and content != PLAIN:
        raise ConfigError(
            "data is sent as plain UTF-8, but content_type= or content_encoding= says otherwise: "
            "encode it yourself, and publish the bytes"
        )
    start, rest = assemble(fields, _GAP).split(tables.long_string(_GAP), 1)
    return [start, *rest.split(tables.short_string(_GAP))]
