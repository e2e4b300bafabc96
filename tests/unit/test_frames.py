"""The transport's reading and writing of frames, held against pamqp."""

import itertools
import struct

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pamqp import body, frame, heartbeat
from pamqp.commands import Basic, Channel, Connection

from tests.support import odd_properties
from twopool.wire import frames
from twopool.wire.acks import Acks
from twopool.wire.frames import Blocked, Closed, Confirm, Returned, Splitter
from twopool.wire.tables import Malformed

names = st.text("abc.-", max_size=12)
contents = st.tuples(
    st.sampled_from(list(odd_properties().values())),
    st.lists(st.binary(min_size=1, max_size=40), max_size=3),
)
deliveries = st.tuples(st.integers(1, 2**63 - 1), st.booleans(), names, names, contents)


def content_frames(channel, properties, parts):
    payload = struct.pack(">HHQ", 60, 0, sum(map(len, parts))) + properties
    header = struct.pack(">BHI", 2, channel, len(payload)) + payload + b"\xce"
    return [header, *(frame.marshal(body.ContentBody(part), channel) for part in parts)]


def unmarshal_all(data):
    while data:
        size, channel, value = frame.unmarshal(data)
        data = data[size:]
        yield channel, value


@given(st.dictionaries(st.integers(1, 2047), st.lists(deliveries, max_size=4)), st.randoms())
def test_frames_interleaved_and_cut_anywhere_give_the_same_messages(sent, random):
    beat = frame.marshal(heartbeat.Heartbeat(), 0)
    pending = {0: [beat, beat]}
    for channel, messages in sent.items():
        for tag, again, exchange, key, content in messages:
            method = frame.marshal(Basic.Deliver("consumer", tag, again, exchange, key), channel)
            pending.setdefault(channel, []).extend([method, *content_frames(channel, *content)])
    turns = [channel for channel, each in pending.items() for _ in each]
    random.shuffle(turns)
    stream = b"".join(pending[channel].pop(0) for channel in turns)
    cuts = sorted(random.sample(range(len(stream)), random.randint(0, len(stream))))

    splitter, got, others = Splitter(), {channel: [] for channel in sent}, []
    for start, end in itertools.pairwise([0, *cuts, len(stream)]):
        lifted = splitter.feed(stream[start:end])
        others += lifted.others
        for channel in sent:
            got[channel] += lifted.deliveries.get(channel, [])

    assert others == [beat, beat]
    for channel, messages in sent.items():
        assert [
            (d.tag, d.redelivered, d.exchange, d.routing_key, d.properties, d.body)
            for d in got[channel]
        ] == [(*head, raw, b"".join(parts)) for *head, (raw, parts) in messages]


alike = st.tuples(st.sampled_from([1, 256]), st.sampled_from(["a", "b", "cc"]), contents)


@given(st.lists(alike, max_size=12), st.integers(0, 3000))
def test_whole_deliveries_in_a_row_keep_their_own_channel_address_and_bytes(sent, cut):
    stream = b""
    for tag, (channel, key, content) in enumerate(sent):
        stream += frame.marshal(Basic.Deliver("consumer", tag, tag % 3 == 0, "x", key), channel)
        stream += b"".join(content_frames(channel, *content))

    splitter = Splitter()
    got = [
        (d.tag, d.redelivered, channel, d.routing_key, d.properties, d.body)
        for part in (stream[:cut], stream[cut:])
        for channel, lifted in splitter.feed(part).deliveries.items()
        for d in lifted
    ]
    assert sorted(got) == [
        (tag, tag % 3 == 0, channel, key, raw, b"".join(parts))
        for tag, (channel, key, (raw, parts)) in enumerate(sent)
    ]


def test_confirms_and_returns_are_lifted_while_closes_also_go_on_to_the_client():
    close = frame.marshal(Channel.Close(404, "NOT_FOUND", 0, 0), 2)
    blocked = frame.marshal(Connection.Blocked("low on memory"), 0)
    stream = [
        frame.marshal(Basic.Return(312, "NO_ROUTE", "shop", "emails"), 1),
        *content_frames(1, b"\0\0", [b"back"]),
        frame.marshal(Basic.Ack(7, multiple=True), 1),
        frame.marshal(Basic.Nack(9, multiple=False, requeue=True), 1),
        close,
        blocked,
    ]
    lifted = Splitter().feed(b"".join(stream))
    assert lifted.signals == [
        (1, Returned(frames.address("shop", "emails"))),
        (1, Confirm(7, multiple=True, taken=True)),
        (1, Confirm(9, multiple=False, taken=False)),
        (2, Closed(404, "NOT_FOUND")),
        (0, Blocked("low on memory")),
    ]
    assert lifted.others == [close, blocked]
    assert not any(lifted.deliveries.values())


@pytest.mark.parametrize("answer", [b"HTTP/1.1 400 Bad Request\r\n", b"\x15\x03\x03\0\2\2\x32"])
def test_a_peer_that_speaks_something_else_is_noticed_at_once(answer):
    with pytest.raises(Malformed):
        Splitter().feed(answer)


@given(names, names, st.binary(max_size=300), st.integers(40, 200))
def test_a_publish_reads_back_in_pamqp_in_frames_that_fit(exchange, key, payload, frame_max):
    properties = Basic.Properties(message_id="m").marshal()
    data = frames.publish(3, frames.address(exchange, key), properties, payload, frame_max)
    channels, (method, header, *parts) = zip(*unmarshal_all(data), strict=True)
    assert set(channels) == {3}
    assert (method.exchange, method.routing_key, method.mandatory) == (exchange, key, True)
    assert (header.body_size, header.properties.message_id) == (len(payload), "m")
    assert b"".join(part.value for part in parts) == payload
    assert all(len(part.value) + 8 <= frame_max for part in parts)


@given(st.lists(st.tuples(st.integers(0, 6), st.lists(st.integers(1, 30)), st.integers(1, 30))))
def test_acks_settle_exactly_the_finished_tags_each_once(steps):
    acks, newest, at_broker = Acks(1), 0, set()
    for arrivals, finished, returned in steps:
        at_broker |= set(range(newest + 1, newest + arrivals + 1))
        newest += arrivals
        acks.newest = newest
        expected = at_broker - {returned, *finished}
        written = [acks.nack(returned, requeue=True), *acks.ack(finished)]
        for _, method in unmarshal_all(b"".join(written)):
            at_broker.remove(method.delivery_tag)  # an unknown tag would close the channel
            if method.multiple:
                at_broker = {tag for tag in at_broker if tag > method.delivery_tag}
        assert at_broker == expected == set(acks)
        assert len(acks) == len(expected)


def test_a_run_of_finished_tags_takes_one_frame():
    acks = Acks(1)
    acks.newest = 1000
    assert acks.ack(list(range(1, 900))) == [frame.marshal(Basic.Ack(899, multiple=True), 1)]
