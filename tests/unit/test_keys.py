import json

import pytest

from tests.support import encode
from twopool.config import Config, Kind
from twopool.envelope import Envelope
from twopool.message import Message
from twopool.policy.dedup import Claim, Stamp
from twopool.policy.keys import key_reader, plain_key_reader, route_key_reader
from twopool.wire.frames import Delivery
from twopool.wire.tables import short_string


def delivered(body=b"", routing_key="prices", key=None, headers=None, **properties):
    body = body if isinstance(body, bytes) else json.dumps(body).encode()
    headers = headers if key is None else {"twopool-key": key}
    address = short_string(b"shop") + short_string(routing_key.encode())
    return Delivery(1, False, address, encode(headers=headers, **properties), body)


def message(*arguments, **more):
    delivery = delivered(*arguments, **more)
    return Message(delivery, Envelope.open(delivery))


@pytest.mark.parametrize(
    ("kind", "body_counts", "routing_key_counts"),
    [(Kind.PAYLOAD, True, True), (Kind.REFERENCE, True, True), (Kind.SIGNAL, False, True)],
)
def test_each_kind_has_its_default_key(kind, body_counts, routing_key_counts):
    read = key_reader(kind)
    assert read(message(1)) == read(message(1, message_id="other")) is not None
    assert (read(message(1)) != read(message(2))) is body_counts
    assert (read(message(1)) != read(message(1, "other"))) is routing_key_counts


@pytest.mark.parametrize(
    "route",
    [
        {"kind": "reference"},
        {"dedup": {"window": 5}},
        {"dedup": {"key": "body"}},
        {"dedup": {"key": ["exchange", "routing_key", "body"]}},
    ],
)
def test_the_short_cut_gives_the_same_key_or_none(route):
    config = Config(namespace="shop", routes={"prices": route})
    short, long = plain_key_reader(config, "prices"), route_key_reader(config, "prices")
    usual = [
        delivered(1),
        delivered(b""),
        delivered(1, "prices.secondary"),
        delivered(1, "a", priority=1),
    ]
    odd = [
        delivered(b"\xff"),
        delivered(1, message_type="sale"),
        delivered(1, headers={"twopool-group": "acme"}),
        delivered(1, headers={"twopool-key": "k"}),
        delivered(1, content_encoding="gzip"),
        delivered(1, content_type="text/plain; charset=latin-1"),
    ]
    for each in usual + odd:
        assert short(each) in [long(Message(each)), *[None] * (each in odd)]


def test_an_empty_body_and_an_empty_routing_key_are_a_key():
    assert key_reader(Kind.REFERENCE)(message(b"", "")) is not None


def test_a_function_beats_the_route_which_beats_the_producer_who_beats_the_kind():
    one, other = message({"sku": 1, "n": 1}, key="x"), message({"sku": 2, "n": 1}, key="x")
    readers = [
        key_reader(Kind.REFERENCE),
        key_reader(Kind.REFERENCE, ["json:sku"]),
        key_reader(Kind.REFERENCE, ["json:sku"], lambda message: message.data["n"]),
    ]
    assert [read(one) == read(other) for read in readers] == [True, False, True]


@pytest.mark.parametrize(
    ("source", "make"),
    [
        ("message_id", lambda value, noise: message(noise, message_id=value)),
        ("header:tenant", lambda value, noise: message(noise, headers={"tenant": value})),
        ("json:a.0.b", lambda value, noise: message({"a": [{"b": value}], "c": noise})),
    ],
)
def test_a_source_reads_only_what_it_names_and_a_blank_is_no_key(source, make):
    read = key_reader(Kind.PAYLOAD, [source])
    assert read(make("x", 1)) == read(make("x", 2)) != read(make("y", 1))
    assert read(make("", 1)) is None
    assert read(make(None, 1)) is None


def test_a_blank_key_from_the_producer_leaves_the_default():
    read = key_reader(Kind.REFERENCE)
    assert read(message(1, key="")) == read(message(1)) != read(message(2, key=""))


def test_values_that_only_look_alike_are_different_keys():
    read = key_reader(Kind.REFERENCE, ["json:a", "json:b"])
    pairs = [("ab", "c"), ("a", "bc"), (1, 0), ("1", 0), (True, 0), (2**70, 0), (2**70 + 1, 0)]
    assert len({read(message({"a": a, "b": b})) for a, b in pairs} - {None}) == len(pairs)


@pytest.mark.parametrize("body", [b"", b"\xff", b"[]", b"7", b'{"a": "text"}', b"[" * 500])
def test_a_body_without_the_path_has_no_key(body):
    assert key_reader(Kind.REFERENCE, ["json:a.b"])(message(body)) is None


@pytest.mark.parametrize("function", [lambda _: 1 / 0, lambda _: None, lambda _: object()])
def test_a_function_that_fails_gives_no_key(function):
    assert key_reader(Kind.REFERENCE, (), function)(message()) is None


@pytest.mark.parametrize("text", [None, "", "here", "there:5", "here:-5", "here:" + "9" * 19])
def test_a_stamp_that_is_odd_or_from_another_clock_is_not_read(text):
    assert Stamp.read(text, "here") is None
    assert Stamp.read(str(Stamp("here", 5)), "here") == ("here", 5)


@pytest.mark.parametrize(
    ("earlier", "later"),
    [((1, None), (2, None)), ((2, 10), (1, 20)), ((2, 10), (1, None))],
    ids=["by arrival", "by stamp", "an arrival is later than any stamp"],
)
def test_the_copy_with_the_later_stamp_survives_whichever_was_in_line(earlier, later):
    def claim(arrived, at):
        return Claim(b"k", arrived, at and Stamp("here", at))

    assert claim(*earlier).absorb(claim(*later))
    assert not claim(*later).absorb(claim(*earlier))
