"""From a foreign producer's bytes to `message.data`."""

import codecs
import gzip
import json
import subprocess
import sys
import typing
import zlib
from dataclasses import dataclass
from datetime import datetime
from decimal import Decimal
from typing import Any, NotRequired

import pytest
from pydantic import BaseModel, ConfigDict, Field, model_validator
from pydantic_core import to_json
from typing_extensions import TypedDict

from tests.support.apps import one_route, taking
from twopool import ConfigError
from twopool.bodies.content import LARGEST_INFLATED
from twopool.testing import Harness

TEXT = '{"name": "Zoë"}'
UTF8 = TEXT.encode()


class Person(BaseModel):
    name: str


def receive(body_type, body, **properties):
    """The data that the handler saw, or the error that the message was parked with."""
    with Harness(one_route(taking(body_type))) as harness:
        harness.publish("work", body, **properties)
        for parked in harness.parked("work"):
            assert (parked.reason, parked.message.body) == ("invalid", body)
            return parked.error
        assert harness.runs[0].message.body == body
        return harness.runs[0].message.data


@pytest.mark.parametrize(
    ("body", "content_type", "content_encoding"),
    [
        (codecs.BOM_UTF8 + UTF8, None, None),
        (TEXT.encode("latin-1"), "application/json; charset=iso-8859-1", None),
        (TEXT.encode("cp1252"), 'text/json;v=1;CHARSET="Windows-1252"', None),
        (TEXT.encode("utf-16"), "application/json; charset=utf-16", None),
        (codecs.BOM_UTF16_BE + TEXT.encode("utf-16-be"), "a/b; charset=UTF-16BE", None),
        (TEXT.encode("latin-1"), "application/json", "ISO-8859-1"),
        (UTF8, "application/json", "utf-8"),
        (UTF8, "application/json", "binary"),
        (gzip.compress(UTF8), None, "gzip"),
        (gzip.compress(UTF8[:5]) + gzip.compress(UTF8[5:]), None, "GZIP"),
        (gzip.compress(codecs.BOM_UTF8 + UTF8), None, "gzip:UTF-8"),
        (gzip.compress(TEXT.encode("latin-1")), "a/b; charset=latin1", "gzip"),
        (zlib.compress(UTF8), None, "deflate"),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else value,
)
def test_data_honours_what_the_message_declares(body, content_type, content_encoding):
    properties = {"content_type": content_type, "content_encoding": content_encoding}
    assert receive(object, body, **properties) == {"name": "Zoë"}
    assert receive(Person, body, **properties) == Person(name="Zoë")
    assert receive(bytes, body, **properties) == body


@pytest.mark.parametrize(
    ("body", "properties", "cause"),
    [
        (gzip.compress(UTF8), {}, "not JSON"),
        (TEXT.encode("latin-1"), {"correlation_id": "; charset=latin1"}, "not JSON"),
        (UTF8, {"content_encoding": "gzip"}, "not gzip"),
        (gzip.compress(UTF8)[:-1], {"content_encoding": "gzip"}, "not gzip"),
        (zlib.compress(UTF8)[:-1], {"content_encoding": "deflate"}, "not deflate"),
        (gzip.compress(UTF8) + b"more", {"content_encoding": "gzip"}, "not gzip"),
        (gzip.compress(b"") * 10_000, {"content_encoding": "gzip"}, "more than 100 gzip streams"),
        (b"1", {"content_type": "a/b; charset=utf-16"}, "not utf-16"),
        (UTF8, {"content_type": "a/b; charset=klingon"}, "unknown charset, 'klingon'"),
        (UTF8, {"content_type": "a/b; charset=punycode"}, "unknown charset"),
        (UTF8, {"content_type": "a/b; charset=zlib"}, "unknown charset"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_nothing_is_guessed_and_a_false_declaration_is_named(body, properties, cause):
    assert cause in receive(object, body, **properties)


def test_a_body_may_inflate_to_the_limit_and_no_further():
    spaces = gzip.compress(b" " * (1 << 20))
    full = gzip.compress(b"1".ljust(1 << 20)) + spaces * ((LARGEST_INFLATED >> 20) - 1)
    assert receive(object, full, content_encoding="gzip") == 1
    assert "past the limit of 64 MiB" in receive(object, spaces * 4096, content_encoding="gzip")


@pytest.mark.parametrize(
    "properties", [{"content_encoding": "gzip"}, {"content_type": "a/b; charset=latin1"}]
)
def test_data_cannot_be_published_under_a_false_declaration(properties):
    with pytest.raises(ConfigError, match="publish the bytes"):
        receive(object, {"name": "Zoë"}, **properties)


@pytest.mark.parametrize(
    "number", ["0.123456789012345678", "12345678901234567890.5", "19.90", "1E+400", "1.5", "7"]
)
def test_a_decimal_gets_every_digit(number):
    assert str(receive(Decimal, number.encode())) == number
    assert str(receive(dict[str, Decimal | None], b'{"a": %b\n}' % number.encode())["a"]) == number


class Line(BaseModel):
    model_config = ConfigDict(strict=True)

    amounts: tuple[Decimal, ...] = Field(alias="Amounts")
    weight: float
    count: int
    at: datetime
    by_year: dict[int, Decimal]
    note: Any


class Wrapped(BaseModel):
    amount: Decimal = Field(decimal_places=18)

    @model_validator(mode="before")
    @classmethod
    def unwrap(cls, data):
        return data["inner"]


def test_exact_decimals_leave_the_rest_of_a_model_as_it_was():
    body = b"""{"Amounts": [0.123456789012345678, 0.123456789012345679], "weight": 2.50,
        "count": 1, "at": "2030-01-02T03:04:05", "by_year": {"2030": 1.10}, "note": [1.10]}"""
    line = receive(Line, body)
    assert list(map(str, line.amounts)) == ["0.123456789012345678", "0.123456789012345679"]
    assert (line.weight, line.at.year, str(line.by_year[2030])) == (2.5, 2030, "1.10")
    assert (type(line.weight), json.dumps(line.note)) == (float, "[1.1]")
    assert "count: int_type" in receive(Line, body.replace(b'"count": 1', b'"count": "1"'))
    assert "not JSON" in receive(Line, body[:-1])


def test_validators_and_limits_see_the_exact_number():
    body = b'{"inner": {"amount": 0.123456789012345678}}'
    assert str(receive(Wrapped, body).amount) == "0.123456789012345678"
    assert "decimal_max_places" in receive(Wrapped, body.replace(b"8}", b"89}"))


class Ids(BaseModel):
    ids: list[int]


@pytest.mark.parametrize("size", [3, 100_000])
def test_an_invalid_body_of_any_size_names_its_first_fault(size):
    body = json.dumps({"ids": [1] + [""] * size}).encode()
    assert receive(Ids, body) == "InvalidBody: the body is not a valid Ids: ids.1: int_parsing"
    assert "json_invalid" in receive(Ids, body[:-1])


class Options(TypedDict):
    name: str
    size: NotRequired[int]


@dataclass
class Page:
    owner: Ids | Person
    options: Options
    padding: str
    number: int = 1


@pytest.mark.parametrize("owner", [Ids(ids=[1]), Person(name="a")])
def test_a_large_body_is_read_like_a_small_one(owner):
    for padding in ("", " " * 100_000):
        data = {"owner": owner, "options": {"name": "a"}, "padding": padding}
        assert receive(Page, to_json(data)) == Page(**data)
        error = receive(Page, to_json(data | {"options": {}}))
        assert error.endswith("Page: options.name: missing")


PEAK = """
import resource, sys
from pydantic import create_model
from twopool.bodies.decode import decoder_for

wide = create_model("Wide", **{f"f{n}": int for n in range(30)})
cases = [
    (create_model("Ids", ids=list[int]), b'{"ids": [%b1]}' % (b'"",' * 600_000)),
    (list[wide], b"[%b{}]" % (b"{}," * 20_000)),
    (wide, b'{"other": [%b1]}' % (b"[]," * 200_000)),
    (dict[str, wide], b'{%b"": 1}' % b"".join(b'"%d": {},' % n for n in range(50_000))),
]
before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
for body_type, body in cases:
    try:
        decoder_for(body_type)(body, bytes(2))
        sys.exit("it was valid")
    except ValueError:
        pass
print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before)
"""


def test_an_invalid_body_needs_little_memory_however_many_faults_it_has():
    grown = int(subprocess.check_output([sys.executable, "-c", PEAK]))
    assert grown * (1 if sys.platform == "darwin" else 1024) < 100 << 20


class Count(BaseModel):
    number: int
    by_id: dict[int, int] = {}
    either: int | float = 0
    anything: Any = None


class PricedCount(Count):
    price: Decimal = Decimal(1)


@pytest.mark.parametrize("kind", [Count, PricedCount])
@pytest.mark.parametrize("padding", ["", " " * 20_000], ids=["small", "large"])
def test_an_int_gets_every_digit_of_a_number_with_a_point(kind, padding):
    def count(number):
        body = f'{{"number": {number}, "by_id": {{"1": 2.0}}, "either": 1.0, "anything": 0.5}}'
        return receive(kind, (body + padding).encode())

    for written in ("9007199254740993", "9007199254740993.0", "9.007199254740993e15"):
        assert repr(count(written)) == repr(
            kind(number=2**53 + 1, by_id={1: 2}, either=1.0, anything=0.5)
        )
    assert [count(each).number for each in ("7.0", '"7"', "1e18")] == [7, 7, 10**18]
    assert count("9007199254740993.5").endswith(": number: int_from_float")
    assert count("1.5").endswith(": number: int_from_float")
    assert count("1e999999999").endswith(": number: finite_number")


class Address(typing.TypedDict):
    since: datetime
    flat: NotRequired[int]


class Customer(typing.TypedDict):
    addresses: list[Address]


def test_standard_typed_dicts_are_validated_at_any_depth():
    data = receive(Customer, b'{"addresses": [{"since": "2030-01-01T00:00:00"}]}')
    assert data == {"addresses": [{"since": datetime(2030, 1, 1)}]}
    assert receive(Customer, b'{"addresses": [{}]}').endswith("addresses.0.since: missing")
