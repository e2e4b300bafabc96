"""Editing twopool's headers leaves every other byte alone."""

import struct
from datetime import UTC, datetime

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pamqp import decode

from tests.support import encode, fields, header_entries, odd_properties
from twopool import Message
from twopool.envelope import ROOM, Envelope, is_plain
from twopool.headers import HEADERS, Headers, Mark, level_marks
from twopool.message import has_unreadable_key
from twopool.wire import frames, tables
from twopool.wire.frames import Delivery
from twopool.wire.properties import Properties


def sized(kind, raw):
    return kind + struct.pack(">I", len(raw)) + raw


def table(entries):
    return b"".join(bytes([len(name)]) + name + value for name, value in entries.items())


def fixed(kinds, width):
    return st.builds(
        bytes.__add__, st.sampled_from(kinds), st.binary(min_size=width, max_size=width)
    )


header_names = st.binary(max_size=20).filter(
    lambda name: name != b"CC" and not name.startswith((b"twopool-", b"x-"))
)
telling_names = st.sampled_from([*sorted(HEADERS), b"x-death", b"x-delivery-count", b"CC"])
raw_values = st.recursive(
    st.just(b"V")
    | fixed([b"t", b"b", b"B"], 1)
    | fixed([b"s", b"u"], 2)
    | fixed([b"I", b"i", b"f"], 4)
    | fixed([b"D"], 5)
    | fixed([b"l", b"d", b"T"], 8)
    | st.builds(sized, st.sampled_from([b"S", b"x"]), st.binary(max_size=20)),
    lambda inner: (
        st.lists(inner, max_size=3).map(lambda items: sized(b"A", b"".join(items)))
        | st.dictionaries(header_names, inner, max_size=3).map(lambda d: sized(b"F", table(d)))
    ),
    max_leaves=6,
)
short_fields = st.dictionaries(
    st.sampled_from(["content_type", "correlation_id", "reply_to", "message_id", "app_id"]),
    st.binary(max_size=255),
)
values = st.recursive(
    st.none() | st.booleans() | st.integers(-(2**63), 2**63 - 1) | st.text()
    | st.floats(allow_nan=False),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=9), inner),
    max_leaves=6,
)  # fmt: skip


def delivery(properties, body=b"body", redelivered=False, to=("events", "order.paid")):
    return Delivery(1, redelivered, frames.address(*to), properties, body)


def marks(*levels):
    return level_marks(dict.fromkeys(levels, Mark.REGULAR))


def round_trip(envelope, **changes):
    sealed = envelope.seal(envelope.headers.replace(**changes), marks(3, 0))
    return sealed[0], Envelope.open(delivery(*sealed, to=("shop.dlx", "emails")))


@given(short_fields, st.dictionaries(header_names, raw_values, max_size=5), st.text(max_size=50))
def test_a_copy_keeps_all_other_bytes(short, headers, error):
    raw = Properties(short, list(headers.items())).encode()
    first = Envelope.open(delivery(raw))
    _, second = round_trip(first, attempts=1, error=error)
    sealed, third = round_trip(second, attempts=2)

    kept = {k: v for k, v in header_entries(sealed).items() if not k.startswith(b"twopool-")}
    assert kept == headers
    assert fields(sealed) | {"headers": None} == (
        {name: bytes([len(value)]) + value for name, value in short.items()}
        | {"delivery_mode": b"\x02", "headers": None}
    )
    assert third.headers == Headers(
        exchange="events", routing_key="order.paid", attempts=2, error=error
    )
    assert third.body == b"body"


@pytest.mark.parametrize("first_failed", [5, 7])
@pytest.mark.parametrize(
    "origin",
    [("shop", "emails"), ("shop", "emails.secondary"), ("shop.events", "emails"), ("", "")],
)
@pytest.mark.parametrize(
    "found",
    [
        ("shop.delay.03", "emails"),
        ("shop.dlx", "emails"),
        ("shop", "emails.secondary"),
        ("shop", "emails.parked"),
        ("", "shop.emails.secondary"),
    ],
)
def test_a_retry_leaves_out_only_what_any_of_its_addresses_tells(origin, found, first_failed):
    envelope = Envelope.open(delivery(encode(), to=origin))
    headers = envelope.headers.replace(first_failed=first_failed, last_failed=7)
    sealed, body = envelope.seal(headers, marks(3), home=("shop", "emails"))

    assert Envelope.open(delivery(sealed, body, to=found)).headers == headers
    assert (b"twopool-exchange" not in sealed) == (origin == ("shop", "emails"))


@pytest.mark.parametrize("raw", odd_properties().values(), ids=odd_properties().keys())
def test_odd_properties_parse_and_encode_to_the_same_bytes(raw):
    assert Properties.parse(raw).encode() == raw


@given(values)
def test_written_values_read_back_here_and_in_pamqp(value):
    raw = tables.write(value)
    assert tables.read(raw) == value
    assert decode.embedded_value(raw) == (len(raw), value)


@given(
    st.binary(min_size=2, max_size=60)
    | st.binary(max_size=40).map(lambda raw: b"\x20\x00" + sized(b"", raw))
    | st.dictionaries(telling_names, raw_values)
    .map(lambda entries: b"\x20\x00" + sized(b"", table(entries))),
    st.binary(max_size=20),
)  # fmt: skip
def test_malformed_properties_and_invalid_headers_never_raise(raw, body):
    arrived = delivery(raw, body, redelivered=True)
    envelope = Envelope.open(arrived, "shop.emails.primary")
    message = Message(arrived, envelope)
    assert isinstance(message.headers, dict)
    assert isinstance(message.properties, dict)
    assert message.attempt >= 1
    assert round_trip(envelope)[1].body == envelope.body


def test_messages_with_the_same_headers_share_nothing_that_can_change():
    own = tables.entries_of({"CC": ["audit"], "tenant": 7, "twopool-due": "soon"})
    raw = Properties({}, own).encode()
    first = Envelope.open(delivery(raw))
    first.properties.headers.clear()
    first.invalid_headers.clear()
    second = Envelope.open(delivery(raw))
    assert second.sent_headers() == {"CC": ["audit"], "tenant": 7}
    assert (second.invalid_headers, second.returns) == (["due"], 0)
    elsewhere = Envelope.open(delivery(raw, redelivered=True, to=("shop", "emails")))
    assert (elsewhere.headers.routing_key, elsewhere.returns) == ("emails", 1)


def test_a_header_nested_without_end_stays_bytes():
    value = b"V"
    for _ in range(5000):
        value = sized(b"A", value)
    read = tables.read(value)
    for _ in range(tables.MAX_DEPTH):
        (read,) = read
    assert isinstance(read, bytes)


def test_what_would_harm_a_copy_moves_into_notes_and_the_handler_still_sees_it():
    headers = {"CC": ["audit"], "x-death": [{"count": 50}], "x-first-death-queue": "theirs"}
    raw = encode(user_id="ann", expiration="9000", headers=headers)
    sealed, again = round_trip(Envelope.open(delivery(raw)))
    assert fields(sealed).keys() == {"headers", "delivery_mode"}
    assert all(name.startswith(b"twopool-") for name in header_entries(sealed))
    assert again.sent_headers() == {"CC": ["audit"]}
    assert again.sent_fields() == {"user_id": "ann", "expiration": "9000", "delivery_mode": 2}


def test_a_copy_loses_the_marks_of_the_levels_that_it_has_passed():
    _, waited = round_trip(Envelope.open(delivery(b"\0\0")))
    sealed, _ = waited.seal(waited.headers, marks(5))
    assert [name for name in header_entries(sealed) if b"wait" in name] == [b"twopool-wait-05"]


def test_properties_with_no_room_for_notes_travel_in_the_body():
    envelope = Envelope.open(delivery(encode(message_id="m", headers={"big": "x" * 131_000})))
    sealed, again = round_trip(envelope, attempts=1)
    assert len(sealed) < ROOM
    assert (again.body, again.sent_headers()) == (b"body", {"big": "x" * 131_000})
    assert again.headers.attempts == 1


def test_only_the_routes_own_primary_queue_tells_where_a_message_came_from():
    death = {
        "queue": "shop.emails.primary",
        "reason": "expired",
        "exchange": "events",
        "routing-keys": ["order.paid"],
        "time": datetime.fromtimestamp(1000, UTC),
        "original-expiration": "9000",
    }
    arrived = delivery(encode(headers={"x-death": [death]}), to=("shop.dlx", "emails"))
    ours = Envelope.open(arrived, "shop.emails.primary")
    theirs = Envelope.open(arrived, "shop.prices.primary")
    assert (ours.headers.routing_key, ours.demotion) == ("order.paid", (1_001_000, 9000))
    assert (theirs.headers.routing_key, theirs.demotion) == ("emails", None)


def test_only_a_first_delivery_with_nothing_to_check_is_plain():
    assert is_plain(delivery(encode(headers={"twopool-sent": 1, "theirs": 2})))
    assert not is_plain(delivery(encode(headers={"twopool-sent": 1, "twopool-due": 2})))
    keyed = delivery(encode(headers={"twopool-key": "k"}))
    assert (is_plain(keyed), is_plain(keyed, with_keys=True)) == (False, True)
    assert not is_plain(delivery(encode(expiration="5")))
    assert not is_plain(delivery(b"\0\0", redelivered=True))


@given(st.lists(st.tuples(st.sampled_from([b"twopool-key", b"twopool-group", b"a"]), raw_values)))
def test_an_unopened_message_has_the_key_and_the_group_of_an_opened_one(entries):
    sent = delivery(Properties({}, entries).encode())
    closed, opened = Message(sent), Message(sent, Envelope.open(sent))
    assert (closed.key, closed.group) == (opened.key, opened.group)
    assert has_unreadable_key(closed) == ("key" in opened.envelope.invalid_headers)


def test_the_headers_of_format_1_keep_their_names_and_meaning():
    numbers = "sent due delay expires packed attempts first-failed last-failed crashes parked batch"
    texts = "key pool exchange routing-key user-id expiration cc error reason stamp"
    stored = dict.fromkeys([*numbers.split(), "again"], 7) | dict.fromkeys(texts.split(), "seven")
    entries = header_entries(encode(headers={f"twopool-{k}": v for k, v in stored.items()}))
    headers, invalid = Headers.read(list(entries.items()))
    assert headers == Headers(**{name.replace("-", "_"): value for name, value in stored.items()})
    assert not invalid
