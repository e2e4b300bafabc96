"""A published model arrives equal, or `publish` refuses it and names the field."""

import math
from collections import deque
from dataclasses import dataclass, field
from datetime import UTC, date, datetime, time, timedelta, timezone
from decimal import Decimal
from enum import Enum, IntFlag
from functools import cached_property
from ipaddress import IPv4Address
from pathlib import PurePosixPath
from typing import Annotated, Any, Literal
from uuid import UUID
from zoneinfo import ZoneInfo

import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import (
    AfterValidator,
    AliasChoices,
    AliasPath,
    Base64Bytes,
    BaseModel,
    ConfigDict,
    Field,
    HttpUrl,
    Json,
    PlainSerializer,
    PrivateAttr,
    RootModel,
    SecretBytes,
    SecretStr,
    computed_field,
    create_model,
)
from pydantic.alias_generators import to_camel
from pydantic_core import to_json

from tests.support.apps import one_route, taking
from twopool import ConfigError
from twopool.bodies.decode import decoder_for
from twopool.bodies.encode import serialize
from twopool.testing import Harness


def round_trip(data, body_type=None):
    with Harness(one_route(taking(body_type or type(data)))) as harness:
        harness.publish("work", data)
        return harness.runs[0].message


def model(annotation, default=..., **config):
    return create_model("Model", __config__=ConfigDict(**config), user_id=(annotation, default))


class Pet(BaseModel):
    name: str = "rex"


class Dog(Pet):
    tricks: int = 1


class Cat(BaseModel):
    kind: Literal["cat"] = "cat"
    weight: float = 1


class Fish(BaseModel):
    kind: Literal["fish"] = "fish"


class Colour(Enum):
    RED = "red"
    NONE = None


class Rights(IntFlag):
    READ = 1
    WRITE = 2


@dataclass
class Box:
    item: Any


class Cached(BaseModel):
    user_id: int
    _seen: int = PrivateAttr(0)

    @computed_field
    @cached_property
    def double(self) -> int:
        return self.user_id * 2


class Closed(Cached, extra="forbid"):
    pass


@pydantic.dataclasses.dataclass
class Login:
    user_id: SecretStr


class ById(BaseModel):
    id: int
    password: SecretStr

    def __eq__(self, other):
        return self.id == other.id


@dataclass
class Aliased:
    user_id: Annotated[int, Field(alias="userId")] = 0


@dataclass
class Swapped:
    first: Annotated[int, Field(alias="second")]
    second: Annotated[int, Field(alias="first")]


@dataclass
class Line:
    price: int
    total: int = field(init=False)

    def __post_init__(self):
        self.total = self.price * 2


def changed(instance, **values):
    for name, value in values.items():
        setattr(instance, name, value)
    return instance


REVEALED = Annotated[SecretStr, PlainSerializer(SecretStr.get_secret_value, when_used="json")]
LOCAL_MEAN_TIME = datetime(1880, 1, 1, tzinfo=ZoneInfo("Europe/Berlin"))  # +00:53:28
ODD_ZONE = timezone(timedelta(seconds=-17))
REPEATED_HOUR = datetime(2030, 10, 27, 2, 30, fold=1, tzinfo=ZoneInfo("Europe/Berlin"))


@pytest.mark.parametrize(
    "sent",
    [
        model(int | None, Field(None, serialization_alias="userId"))(user_id=7),
        model(int, Field(validation_alias="in", serialization_alias="out"))(**{"in": 7}),
        model(int, Field(validation_alias=AliasChoices("id", "user_id")))(id=7),
        model(int, alias_generator=to_camel)(userId=7),
        model(int, Field(0, exclude=True))(),
        model(REVEALED)(user_id="hunter2"),
        model(float, ser_json_inf_nan="strings")(user_id=math.inf),
        model(str)(user_id="NaN, Infinity and **********"),
        model(datetime)(user_id=datetime(2030, 1, 1, tzinfo=ZoneInfo("Asia/Kathmandu"))),
        model(HttpUrl)(user_id="https://example.com"),
        model(Pet)(user_id=Pet()),
        model(dict[str, Any])(user_id={"a": [1, None]}),
        RootModel[list[Decimal]](["0.123456789012345678"]),
        Cached(user_id=1),
    ],
    ids=repr,
)
def test_a_model_arrives_equal_and_other_readers_get_its_usual_json(sent):
    message = round_trip(sent)
    assert message.data == sent
    assert message.body == sent.model_dump_json(by_alias=True).encode()


@pytest.mark.parametrize("sent", [Aliased(7), Line(7)], ids=repr)
def test_a_standard_dataclass_arrives_equal_under_its_field_names(sent):
    message = round_trip(sent)
    assert (message.data, message.body) == (sent, to_json(sent))
    assert round_trip([sent], list[type(sent)]).data == [sent]


def test_a_time_in_the_repeated_hour_arrives_as_the_same_moment():
    sent = model(datetime | int)(user_id=REPEATED_HOUR)
    assert round_trip(sent).data.user_id.timestamp() == REPEATED_HOUR.timestamp()


@pytest.mark.parametrize(
    ("sent", "words"),
    [
        (model(SecretStr)(user_id="hunter2"), "user_id is a secret"),
        (model(list[SecretBytes])(user_id=[b"hunter2"]), "user_id.0 is a secret"),
        (model(pydantic.Secret[int])(user_id=7), "user_id is a secret"),
        (Login("hunter2"), "user_id is a secret"),
        ({"a": [SecretStr("hunter2")]}, "a.0 is a secret"),
        (Box(SecretStr("hunter2")), "item is a secret"),
        ({"a": {"b": math.nan}}, "a.b is NaN or infinite"),
        ([-math.inf], "0 is NaN or infinite"),
        (math.nan, "it is NaN"),
        ({"a": iter([math.nan])}, "holds a NaN"),
        (iter([SecretStr("hunter2")]), "0 is a secret"),
        ({"a": RootModel[float](math.nan)}, "a.root is NaN"),
        (ById(id=1, password="hunter2"), "password is a secret"),
        (model(float)(user_id=math.inf), "user_id is NaN or infinite"),
        (model(float | None)(user_id=math.nan), "user_id is NaN"),
        (model(float, ser_json_inf_nan="constants")(user_id=math.nan), "user_id is NaN"),
        ({"cats": [Cat(weight=math.nan)]}, "cats.0.weight is NaN"),
        (model(int, Field(0, exclude=True))(user_id=7), "user_id would not arrive equal"),
        (model(int, Field(0, validation_alias=AliasPath("a", 0)))(a=[7]), "user_id would not"),
        (model(Annotated[int, AfterValidator(lambda n: n * 100)])(user_id=7), "user_id would not"),
        (model(Pet)(user_id=Dog()), "user_id would not"),
        ([model(Pet)(user_id=Dog())], "0.user_id would not"),
        (model(str | date)(user_id=date.min), "user_id would not"),
        (model(dict[str, Any])(user_id={"at": date.min}), "user_id.at would not"),
        (model(bytes, ser_json_bytes="base64")(user_id=b"abc"), "user_id would not"),
        (model(int, extra="allow")(user_id=1, more={1}), "more would not"),
        (changed(Cached(user_id=1), _seen=1), "_seen would not"),
        (changed(model(int)(user_id=1), user_id="1"), "user_id would not"),
        (model(int, None)(), "user_id: int_type"),
        (model(str, Field("", min_length=1))(), "user_id: string_too_short"),
        (model(Json[list[int]])(user_id="[1]"), "user_id: json_type"),
        (Closed(user_id=1), "double: extra_forbidden"),
        (model(bytes)(user_id=b"\xff"), "user_id cannot be written"),
        (model(datetime)(user_id=LOCAL_MEAN_TIME), "user_id has a time-zone offset"),
        (model(list[time])(user_id=[time(tzinfo=ODD_ZONE)]), "user_id.0 has a time-zone offset"),
        (model(datetime | int)(user_id=LOCAL_MEAN_TIME), "user_id has a time-zone offset"),
        ({"a": [{"b": LOCAL_MEAN_TIME}]}, "a.0.b has a time-zone offset"),
        (Box(LOCAL_MEAN_TIME), "item has a time-zone offset"),
        ({LOCAL_MEAN_TIME: 1}, "it has a key that has a time-zone offset"),
        (Swapped(1, 2), "first would not arrive equal"),
        ({"a": changed(Line(1), total=5)}, "a.total would not arrive equal"),
        ({1: "a", "1": "b"}, "it has keys that are the same"),
        ({"a": [{"b": 1}, {"b": 1, b"b": 2}]}, "a.1 has keys that are the same"),
        (Box({Colour.RED: 1, "red": 2}), "item has keys that are the same"),
        (model(dict[int | str, int])(user_id={1: 1, "1": 2}), "user_id.1 would not"),
        ({"a": {SecretStr("hunter2"): 1}}, "a has a key that is a secret"),
        ({("a", SecretStr("hunter2")): 1}, "it has a key that is a secret"),
        (model(dict[SecretStr, int])(user_id={"hunter2": 1}), "user_id"),
        ({"a": [object()]}, "a.0 cannot be written"),
        ({"a": "\ud800"}, "a cannot be written"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_would_arrive_changed_is_refused_by_name(sent, words):
    with pytest.raises(ConfigError) as caught:
        round_trip(sent, object)
    assert words in str(caught.value)
    assert "hunter2" not in str(caught.value)


def test_data_that_holds_itself_is_refused():
    loop = []
    loop.append(loop)
    with pytest.raises(ConfigError, match="Circular"):
        round_trip(loop, object)


def test_plain_data_is_sent_as_its_usual_json():
    data = {"text": "NaN **********", "at": date.min, "boxes": [Box((1, 2)), Pet()], 1: {}}
    assert round_trip(data, object).body == to_json(data)


@pytest.mark.parametrize(
    "options",
    [
        {"delay": timedelta(days=3), "expires": 60},
        {"delay": 60, "expires": 60},
        {"at": datetime(2100, 1, 2, tzinfo=UTC), "expires": datetime(2100, 1, 1, tzinfo=UTC)},
    ],
)
def test_a_message_that_would_expire_before_it_is_due_is_refused(options):
    with Harness(one_route()) as harness:
        with pytest.raises(ConfigError, match="expire before it is due"):
            harness.publish("work", 1, **options)
        harness.publish("work", 2, delay=60, expires=61)
        harness.drain()
        assert [run.message.data for run in harness.runs] == [2]


# Each is an annotation, and a strategy for what such a field may be given.
LEAVES = [
    (int, st.integers()),
    (float, st.floats()),
    (str, st.text(max_size=5)),
    (bool, st.booleans()),
    (bytes, st.binary(max_size=3)),
    (Decimal, st.decimals(allow_nan=False, allow_infinity=False)),
    (datetime, st.datetimes(timezones=st.none() | st.just(UTC))),
    (date, st.dates()),
    (time, st.times()),
    (timedelta, st.timedeltas()),
    (UUID, st.uuids()),
    (complex, st.complex_numbers(allow_nan=False)),
    (Colour, st.sampled_from(Colour)),
    (Rights, st.from_type(Rights)),
    (Literal[1, "1", True], st.sampled_from([1, "1", True])),
    (SecretStr, st.text(max_size=3)),
    (Base64Bytes, st.just(b"YWJj")),
    (IPv4Address, st.ip_addresses(v=4)),
    (PurePosixPath, st.just("a/b")),
    (Annotated[int, AfterValidator(lambda n: n + 1)], st.integers()),
    (Annotated[float, PlainSerializer(lambda n: f"{n:.1f}")], st.floats()),
    (Any, st.sampled_from([1, "a", (1,), {1: 2}, date.min, Pet(), math.nan])),
]
MODELS = [
    (Pet, st.sampled_from([Pet(), Dog()])),
    (Annotated[Cat | Fish, Field(discriminator="kind")], st.builds(Cat, weight=st.floats())),
    (Box, st.builds(Box, st.integers() | st.dates())),
]
FIELDS = [
    *[{}] * 6,
    {"alias": "Other"},
    {"serialization_alias": "Other"},
    {"serialization_alias": "first"},
    {"validation_alias": "Other"},
    {"exclude": True},
    {"strict": True},
]
CONFIGS = [
    *[{}] * 6,
    {"alias_generator": to_camel},
    {"extra": "forbid"},
    {"use_enum_values": True},
    {"str_to_upper": True},
    {"ser_json_timedelta": "float"},
    {"ser_json_bytes": "hex"},
    {"ser_json_inf_nan": "strings"},
]


@st.composite
def types(draw):
    one, values = draw(st.sampled_from(LEAVES + MODELS))
    leaf, leaves = draw(st.sampled_from(LEAVES))
    shapes = [
        *[(one, values)] * 4,
        (one | None, st.none() | values),
        (one | leaf, values | leaves),
        (list[one], st.lists(values, max_size=2)),
        (deque[one], st.lists(values, max_size=2)),
        (tuple[one, leaf], st.tuples(values, leaves)),
        (dict[str, one], st.dictionaries(st.text(max_size=2), values, max_size=2)),
        (dict[int, one], st.dictionaries(st.integers(), values, max_size=2)),
    ]
    return draw(st.sampled_from(shapes))


@st.composite
def models(draw):
    annotation, values = draw(types())
    options = draw(st.sampled_from(FIELDS))
    if options.get("strict") and annotation not in (int, float, Decimal, datetime, timedelta, UUID):
        options = {}
    config = ConfigDict(**draw(st.sampled_from(CONFIGS)))
    fields = {"user_id": (annotation, Field(**options)), "price": (Decimal, Decimal(1))}
    kind = create_model("Model", __config__=config, first=(int, 0), **fields)
    return kind.model_validate({"user_id": draw(values)}, by_name=True)


@settings(max_examples=600)
@given(models())
def test_any_model_arrives_equal_or_is_refused_by_name(sent):
    try:
        body, _ = serialize(sent)
    except ConfigError as error:
        named = str(error)
    else:
        decode = decoder_for(type(sent))
        # As a bare number, the price makes the decoder take the path that keeps every digit.
        for each in (body, body.replace(b'"price":"1"', b'"price":1.00')):
            arrived = decode(each, bytes(2))
            assert arrived == sent or (
                "nan" in repr(sent) and repr(arrived.user_id) == repr(sent.user_id)
            )
        return
    assert any(name in named for name in ("user_id", "userId", "Other", "first"))
