"""Writing `about` as JSON for many parked messages of one layout, without opening each.

A form is kept only if it gives the first message exactly what the slow way gives.
"""

import json
from collections.abc import Callable, Mapping
from functools import lru_cache, partial
from operator import call

from pydantic_core import to_json

from twopool.headers import header_name, read_number, value_reader
from twopool.operate.messages.message import StoredMessage, digest, moment_form, readable
from twopool.wire import tables
from twopool.wire.layout import Layout, Name
from twopool.wire.properties import read_field

Writer = Callable[[bytes], bytes]  # from a raw value to JSON

_TIMES = ("first_failed", "last_failed", "parked", "expires")
_NOTED = ("reason", "error", "group", "attempts", *_TIMES, "exchange", "routing_key")
_AMONG_FIELDS, _AMONG_HEADERS = ("user_id", "expiration"), ("key", "group")


class _Invalid(Exception):
    """One of twopool's headers has a value that opening the message would drop."""


def about_as_json(message: StoredMessage) -> bytes:
    layout = message.plain_layout
    form: _Form | None = layout.derived.get(_Form) if layout else None
    if form and (quick := form.fill(message)):
        return quick
    slow = as_json(message.about())
    if layout and _Form not in layout.derived and not message.opened[0].invalid_headers:
        form = _Form(layout, message)
        # Whether a copy list is shown depends on its value.
        is_right = form.fill(message) == slow and message.opened[1].cc is None
        layout.derived[_Form] = form if is_right else None
    return slow


def as_json(value: object) -> bytes:
    """The quick encoder leaves what is not ASCII unescaped, and a terminal may obey some of it."""
    text = to_json(value)
    return text if text.isascii() else json.dumps(value, separators=(",", ":")).encode()


class _Form:
    """The text that the messages share, with a gap for each value."""

    def __init__(self, layout: Layout, message: StoredMessage) -> None:
        sent, gaps = message.opened[0].properties, list[tuple[Name, Writer]]()

        def gap(name: Name, write: Writer) -> bytes:
            gaps.append((name, write))
            return b"%b"

        def noted(*fields: str) -> dict[str, bytes]:
            names = {field: header_name(field).encode() for field in fields}
            return {f: gap(n, _noted_writer(f)) for f, n in names.items() if n in layout.places}

        about = dict.fromkeys(message.about(), b"null") | {"id": b"%b", "ref": b'"%b"'}
        about |= {"route": b"%b", **noted(*_NOTED), "size": b"%d"}
        fields = {name: gap(name, _field_writer(name)) for name in sent.fields}
        about["properties"] = _object(fields | noted(*_AMONG_FIELDS))
        own = {readable(name): gap(name, _write_header) for name, _ in sent.headers}
        own |= {header_name(field): text for field, text in noted(*_AMONG_HEADERS).items()}
        about["headers"] = _object(own)

        self._text = _object(about)
        self._values = layout.picker(name for name, _ in gaps)
        self._writers = [write for _, write in gaps]
        self._id = layout.places.get("message_id")
        self._own = sorted((name, layout.places[name]) for name, _ in sent.headers)

    def fill(self, message: StoredMessage) -> bytes | None:
        facts, raw, body = message.facts, message.delivery.properties, message.delivery.body
        raw_id = self._id and raw[self._id]
        own = [(name, raw[place]) for name, place in self._own] if self._own else []
        try:
            return self._text % (
                _write_text(raw_id) if raw_id else b"null",
                digest(facts.route, facts.since, facts.due, raw_id, own, body).encode(),
                _write_route(facts.route),
                *map(call, self._writers, self._values(raw)),
                len(body),
            )
        except (_Invalid, TypeError):  # the second if two names read alike, and so share a gap
            return None


def _object(members: Mapping[str, bytes]) -> bytes:
    pairs = (as_json(name).replace(b"%", b"%%") + b":" + text for name, text in members.items())
    return b"{%b}" % b",".join(pairs)


def _write_text(raw: bytes) -> bytes:
    return b'"%b"' % raw if raw.isalnum() else as_json(readable(raw))


def _write_header(raw: bytes) -> bytes:
    return as_json(readable(tables.read(raw)))


def _write_noted(read: Callable[[bytes], object], raw: bytes) -> bytes:
    if (value := read(raw)) is None:
        raise _Invalid
    return as_json(readable(value))


def _write_time(raw: bytes) -> bytes:
    unix_ms: int | None = read_number(raw)
    if unix_ms is None:
        raise _Invalid
    return _second(unix_ms // 1000) % (unix_ms % 1000)


# Neighbours share most of their values.
_write_route = lru_cache(maxsize=256)(as_json)


@lru_cache(maxsize=1024)
def _second(unix_seconds: int) -> bytes:
    return as_json(moment_form(unix_seconds))


@lru_cache
def _noted_writer(field: str) -> Writer:
    if field in _TIMES:
        return _write_time
    return lru_cache(maxsize=1024)(partial(_write_noted, value_reader(field)))


@lru_cache
def _field_writer(name: str) -> Writer:
    if name == "message_id":
        return _write_text
    return lru_cache(maxsize=256)(lambda raw: as_json(readable(read_field(name, raw))))
