"""Messages that differ must all run, and true duplicates must still fold."""

import gzip
import json
from dataclasses import dataclass
from datetime import date
from decimal import Decimal
from enum import Enum
from uuid import UUID

import pytest
from pydantic import BaseModel, Field, SecretStr

from tests.support.apps import one_route, taking
from twopool import ConfigError
from twopool.testing import Harness

BUFFERED = {"buffer": {"max_wait": "1s"}}
FOLDING = [{"kind": "reference"}, {"kind": "signal"}, {"dedup": {"window": "1m"}}]
SOURCES = [{"exchange": "users"}, {"exchange": "orders"}, {"exchange": "events", "key": "#"}]


def runs_of(bodies, *, key=None, handler=None, **route):
    route = {"kind": "reference", **BUFFERED, **route}
    with Harness(one_route(handler, key=key, **route)) as harness:
        for body in bodies:
            harness.publish("work", body)
        harness.drain()
        return len(harness.runs)


@pytest.mark.parametrize("headers", [{}, {"twopool-key": "1"}])
@pytest.mark.parametrize("route", FOLDING)
def test_messages_from_different_sources_are_not_duplicates(route, headers):
    sent = [("users", ""), ("orders", ""), ("events", "a"), ("events", "b"), ("shop", "work")]
    with Harness(one_route(bind=SOURCES, **route, **BUFFERED)) as harness:
        for exchange, key in sent * 2:
            harness.send(exchange, key, {"id": 1}, headers=headers)
        harness.drain()
        ran = [(run.message.exchange, run.message.routing_key) for run in harness.runs]
        assert ran == sent


@pytest.mark.parametrize(("key", "runs"), [("json:id", 1), (["exchange", "json:id"], 2)])
def test_a_key_that_the_route_names_spans_sources_unless_it_includes_them(key, runs):
    with Harness(one_route(bind=SOURCES, dedup={"key": key, "window": "1m"})) as harness:
        harness.send("users", "", {"id": 1})
        harness.send("orders", "", {"id": 1})
        harness.drain()
        assert len(harness.runs) == runs


@pytest.mark.parametrize("key", [None, "1"])
def test_another_type_or_group_is_another_message(key):
    with Harness(one_route(kind="reference", **BUFFERED)) as harness:
        for options in [{}, {"type": "made"}, {"type": "gone"}, {"group": "a"}, {"group": "b"}] * 2:
            harness.publish("work", {"id": 1}, key=key, **options)
        harness.drain()
        assert [run.message.copies for run in harness.runs] == [2] * 5


def test_a_message_keeps_its_key_through_a_retry_and_in_the_secondary_pool():
    app = one_route(bind=SOURCES, dedup={"window": "1h"}, retry={"attempts": 2})
    with Harness(app) as harness:
        harness.fail("work")
        for _ in range(2):
            harness.send("users", "", {"id": 1})
        harness.publish("work", {"id": 2})
        harness.publish("work", {"id": 2}, delay=5)
        harness.send("shop", "work.secondary", {"id": 2})
        harness.drain()
        assert [run.succeeded for run in harness.runs] == [False, True, True]


def test_the_same_bytes_in_another_charset_are_another_message():
    with Harness(one_route(dedup={"window": "1m"})) as harness:
        for charset in ("utf-8", "latin-1", "utf-8"):
            harness.publish("work", '"é"'.encode(), content_type=f"text/json; charset={charset}")
        assert [run.message.data for run in harness.runs] == ["é", "Ã©"]


@pytest.mark.parametrize(
    "empty", [None, "", " ", [], {}, [None], [[]], {"a": None}, {"a": ""}, ["a", None]], ids=repr
)
def test_an_empty_key_is_no_key(empty):
    bodies = [{"id": empty, "n": n} for n in range(3)]
    assert runs_of(bodies, dedup={"key": "json:id"}) == 3
    assert runs_of(bodies, key=lambda message: message.data["id"]) == 3


@pytest.mark.parametrize("route", [{"dedup": {"key": "json:id"}}, {"key": lambda m: m.data["id"]}])
@pytest.mark.parametrize(
    "ids",
    [
        ("0.123456789012345678", "0.123456789012345679"),
        ("0.1", "0.10000000000000000001"),
        ("9007199254740992.0", "9007199254740993.0"),
        ("[1e400]", "[2e400]"),
        ("1e-400", "2e-400"),
        ("NaN", "NaN"),
        (str(10**40), str(10**40 + 1)),
        ("0", "false", '"0"', "[0]", '{"0": 0}', "[[0]]"),
    ],
    ids=lambda ids: ids[0],
)
def test_numbers_that_only_round_alike_are_different_keys(ids, route):
    assert runs_of([b'{"id": %b}' % id.encode() for id in ids], **route) == len(ids)


@pytest.mark.parametrize("id", ["0", "false", "1.50", "0.123456789012345678", '{"a": [1.5, null]}'])
def test_an_odd_key_is_still_a_key(id):
    bodies = [b'{"id": %b, "n": %d}' % (id.encode(), n) for n in range(3)]
    assert runs_of(bodies, dedup={"key": "json:id"}) == 1


class Login(BaseModel):
    password: SecretStr = SecretStr("x")
    hidden: int = Field(0, exclude=True)
    note: str | None = None


class Other(Login):
    pass


@dataclass
class Pair:
    left: object


class Colour(Enum):
    RED = 1


class Size(Enum):
    BIG = 1


DISTINCT = [
    *(1, "1", b"1", b'"1', 1.5, True, [1], {1}, {1: 1}, {"1": 1}, Pair(1), Colour.RED, Size.BIG),
    *(SecretStr("a"), SecretStr("b"), [SecretStr("a")], [SecretStr("b")], Pair(SecretStr("a"))),
    *(Login(), Other(), Login(password="y"), Login(hidden=1), Pair(SecretStr("b"))),
    *(Decimal("1." + "0" * 40 + "1"), Decimal("1." + "0" * 40 + "2"), [b"\xff"], [b"\xfe"]),
    *(date(2030, 1, 2), "2030-01-02", UUID(int=1), "é", "\udcc3\udca9", ("a", "bc"), ("ab", "c")),
]


def test_a_function_may_return_any_value_and_each_is_its_own_key():
    def key(message):
        return DISTINCT[message.data]

    assert runs_of([*range(len(DISTINCT))] * 2, key=key) == len(DISTINCT)


def test_equal_sets_and_dicts_are_one_key_in_any_order():
    assert runs_of([[0, 8, 16], [16, 8, 0]], key=lambda message: set(message.data)) == 1
    assert runs_of([{"a": 1, "b": 2}, {"b": 2, "a": 1}], key=lambda message: message.data) == 1


async def forgotten():
    pass


@pytest.mark.parametrize(
    "key",
    [
        lambda _: set(),
        lambda _: ("tenant", None),
        lambda _: SecretStr(""),
        lambda _: Pair(None),
        lambda _: (each for each in ()),
        lambda _: forgotten(),
        lambda message: message.data.get,
    ],
)
def test_a_function_whose_result_names_nothing_gives_no_key(key):
    assert runs_of([{"n": 1}, {"n": 2}], key=key) == 2


class Sku(BaseModel):
    sku: int


@pytest.mark.parametrize("body_type", [object, Sku])
@pytest.mark.parametrize("broken", [b'{"sku":', b"", b"\xff"])
@pytest.mark.parametrize(
    "route",
    [
        *FOLDING,
        {"kind": "reference", "dedup": {"key": "message_id"}},
        {"kind": "reference", "key": lambda message: message.message_id},
    ],
)
def test_a_broken_body_never_takes_the_place_of_a_good_one(route, broken, body_type):
    with Harness(one_route(taking(body_type), **route, **BUFFERED)) as harness:
        for body in (b'{"sku":1}', broken):
            harness.publish("work", body, key="k", message_id="m")
        harness.drain()
        assert [run.message.body for run in harness.runs if run.succeeded] == [b'{"sku":1}']
        assert [parked.message.body for parked in harness.parked("work")] == [broken]


def test_bodies_that_are_not_json_still_fold_with_each_other():
    assert runs_of([b"a", b"b", b""], handler=lambda message: None, kind="signal") == 1


def test_a_json_key_is_read_from_a_compressed_body():
    with Harness(one_route(dedup={"key": "json:id", "window": "1m"})) as harness:
        for n, id in enumerate("aab"):
            body = gzip.compress(json.dumps({"id": id, "n": n}).encode())
            harness.publish("work", body, content_encoding="gzip")
        assert [run.message.data["n"] for run in harness.runs] == [0, 2]


@pytest.mark.parametrize("option", ["key", "group", "message_id"])
@pytest.mark.parametrize("value", [[], {}, (None,), SecretStr("a"), Login(), object()])
def test_a_producers_key_whose_text_could_be_anothers_is_refused(option, value):
    with Harness(one_route()) as harness, pytest.raises(ConfigError, match=f"{option}= takes text"):
        harness.publish("work", 1, **{option: value})
