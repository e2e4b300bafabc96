"""What is learnt from one message's layout must give the next exactly what the slow way gives."""

import json

from hypothesis import given
from hypothesis import strategies as st

from tests.support import odd_properties
from twopool.operate.messages.rewriter import Rewriter
from twopool.operate.parked import about_form
from twopool.operate.parked.message import Origin, ParkedMessage
from twopool.wire import frames, tables
from twopool.wire.layout import layout_of
from twopool.wire.properties import Properties

ORIGIN = Origin("orders", "shop.orders.primary", None, 10**12)

short = st.binary(min_size=2, max_size=2) | st.sampled_from(
    [b"%b", b"12", b"%%", b'"\\', "é".encode()]
)
text = short.map(lambda raw: b"S" + tables.long_string(raw))
number = st.integers(0, 2**41).map(tables.write)
FIELDS = dict.fromkeys(("content_type", "message_id", "user_id", "expiration"), short)
FIELDS |= dict.fromkeys(("priority", "delivery_mode"), st.binary(min_size=1, max_size=1))
USUAL = dict.fromkeys((b"twopool-reason", b"twopool-exchange", b"twopool-routing-key"), text)
OTHERS = dict.fromkeys((b"twopool-error", b"twopool-group", b"twopool-sent", b"own", b"CC"), text)
OTHERS |= dict.fromkeys((b"twopool-parked", b"twopool-expires", b"twopool-delay"), number)
OTHERS |= dict.fromkeys((b"twopool-key", b"twopool-user-id", b"twopool-cc", b"%b"), text)
OTHERS |= dict.fromkeys((b"\xff", b"\\xff", b"twopool-attempts", b"twopool-last-failed"), text)
OTHERS |= dict.fromkeys((b"twopool-replayed", b"twopool-wait-03", b"x-delivery-count"), number)


@st.composite
def alike(draw):
    """Properties with the same names and lengths, and other values."""
    fields = draw(st.sets(st.sampled_from(list(FIELDS)), max_size=3))
    names = [*USUAL, *draw(st.lists(st.sampled_from(list(OTHERS)), max_size=4))]
    names = draw(st.permutations(names))[draw(st.sampled_from([0, 0, 0, 1])) :]
    return [
        Properties(
            {name: draw(FIELDS[name]) for name in sorted(fields)},
            [(name, draw((USUAL | OTHERS)[name])) for name in names],
        ).encode()
        for _ in range(4)
    ]


def parked(raw):
    return ParkedMessage(ORIGIN, frames.Delivery(1, False, frames.address("a", "b"), raw, b"body"))


def afresh(envelope, headers):
    return envelope.seal(headers.afresh().replace(replayed=7))


def opened_alone(raw):
    layout_of(raw).derived.clear()
    return parked(raw).opened


@given(alike())
def test_a_message_is_opened_and_copied_as_it_would_be_alone(raws):
    rewriter = Rewriter(lambda m: afresh(*m.opened), "delivery_mode", b"twopool-replayed")
    assert len({layout_of(raw) for raw in raws}) == 1
    alone = list(map(opened_alone, raws))
    for message, (envelope, headers) in zip(map(parked, raws), alone, strict=True):
        assert rewriter.copy(message) == afresh(envelope, headers)
        assert (message.opened[0].properties, message.opened[1]) == (envelope.properties, headers)
        facts = message.facts
        assert (facts.error, facts.group, facts.since) == (
            headers.error,
            headers.group,
            headers.parked,
        )


@given(alike())
def test_an_export_says_of_a_message_what_it_would_say_alone(raws):
    for raw in raws * 2:
        assert about_form.about_as_json(parked(raw)) == about_form.as_json(parked(raw).about())


def test_an_export_opens_a_workers_messages_only_until_their_layout_is_known():
    entries = [(name, tables.write("ab")) for name in (*USUAL, b"twopool-group", b"own")]
    entries.append((b"twopool-parked", tables.write(10**12)))
    messages = [parked(Properties({"message_id": b"%d" % n}, entries).encode()) for n in range(9)]
    ids = [json.loads(about_form.about_as_json(message))["id"] for message in messages]
    assert (ids, sum(each._opened is not None for each in messages)) == (list("012345678"), 2)


def test_a_workers_message_is_opened_only_until_its_layout_is_known():
    entries = [(name, tables.write("ab")) for name in USUAL]
    rewritten = []
    rewriter = Rewriter(
        lambda m: rewritten.append(m) or afresh(*m.opened), "delivery_mode", b"twopool-replayed"
    )
    for count in range(10, 50):
        rewriter.copy(parked(Properties({"message_id": b"%d" % count}, entries).encode()))
    assert len(rewritten) <= 2


def test_a_value_that_looks_like_a_header_is_not_one():
    real = Properties({}, [(b"a", tables.write("")), (b"twopool-error", tables.write("x"))])
    fake = Properties({}, [(b"a", tables.write(tables.join(real.headers[1:])))])
    assert len(real.encode()) == len(fake.encode())
    assert [parked(each.encode()).facts.error for each in (real, fake)] == ["x", None]


def test_each_value_of_foreign_properties_is_found():
    for raw in odd_properties().values():
        properties, layout = Properties.parse(raw), layout_of(raw)
        expected = properties.fields | dict(properties.headers)
        assert dict(zip(expected, layout.picker(expected)(raw), strict=True)) == expected
